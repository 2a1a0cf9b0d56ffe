"""The core as a strategy in itself, on real design spaces, with a made-up clock."""

import numpy as np
from support import digests, drive, make_context, matmul
from tvm.s_tir import meta_schedule as ms

from tvm_droplet.search.core.axes import INLINE, Location, Tile, inner_moves
from tvm_droplet.search.core.space import Point, Space
from tvm_droplet.search.core.strategy import DropletSearch
from tvm_droplet.search.core.surrogate import by_promise

KERNEL = "matmul:m=32,k=32,n=32"


def core(**options):
    return DropletSearch(explorer="replay-trace", **options)


def test_one_batch_explores_and_large_ones_are_split(target):
    batches = drive(make_context(KERNEL, target, core()), 100, batch=64)
    assert [len(batch) for batch in batches] == [32, 32, 32, 4]


def test_the_surrogate_learns_which_feature_matters():
    rng = np.random.default_rng(0)
    tried, untried = (
        [dict(zip("abcd", row, strict=True)) for row in rng.uniform(0, 6, (n, 4))] for n in (40, 99)
    )
    order = list(by_promise(tried, [-abs(row["c"] - 2) for row in tried], untried))
    assert sorted(order) == list(range(99))
    assert all(abs(untried[index]["c"] - 2) < 1 for index in order[:8])


def test_two_tiles_trade_a_factor_and_one_leaps():
    moves = set(inner_moves([Tile(2), Tile(2, 16)], ((8, 4), (8, 4))))
    assert {((4, 8), (16, 2)), ((16, 2), (4, 8)), ((1, 32), (8, 4))} <= moves
    assert not {((4, 8), (4, 8)), ((8, 4), (1, 32))} & moves


def test_the_gains_of_one_batch_are_mixed(target):
    context = make_context(KERNEL, target)
    space, (a, b), (c, d) = Space(context, context.generate_design_space()), "ab", "cd"
    centre, gains = Point(0, (a, c, 0, 0)), [Point(0, (b, c, 0, 0)), Point(1, (a, d, 0, 0))]
    assert Point(0, (b, d, 0, 0)) in space.mixes(centre, gains)


def test_a_second_run_descends_at_once_and_repeats_no_record(target):
    database = ms.database.MemoryDatabase()
    first, second = (
        drive(make_context(matmul(4, 4, 2), target, core(**options)), 12, database=database)
        for options in ({}, {"explore_trials": 12, "descent_trials": 5})
    )
    assert len(digests(second)) == 5
    assert len(set(digests(first + second))) == 17


def test_a_block_moves_both_ways_between_the_loops_of_its_consumer(target):
    context = make_context("conv2d:channels=4,size=8,filters=4", target)
    space = Space(context, context.generate_design_space()[:1])
    axes = space._sketches[0].axes
    at = axes.index(Location())
    centre, _ = space.replay(Point(0, tuple(4 if a == Location() else None for a in axes)), 1)
    moves = [
        point for point in space.neighbours(centre, 1) if point.values[at] != centre.values[at]
    ]
    reached = {space.replay(point, 1)[0].values[at] for point in moves}
    assert INLINE in reached and max(reached) > centre.values[at]
