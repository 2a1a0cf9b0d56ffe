"""The core as a strategy in itself, on real design spaces, with a made-up clock."""

import numpy as np
from support import digests, drive, made_up_secs, make_context, matmul
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_droplet.search.core.axes import INLINE, Location
from tvm_droplet.search.core.space import Point, Space
from tvm_droplet.search.core.strategy import DropletSearch

KERNEL = "matmul:m=32,k=32,n=32"


def core(**options):
    return DropletSearch(explorer="replay-trace", **options)


def test_the_cost_model_orders_the_neighbours(target):
    @derived_object
    class Oracle(ms.cost_model.PyCostModel):
        def predict(self, context, candidates):
            return np.array([1 / made_up_secs(candidate)[0] for candidate in candidates])

    context = make_context(KERNEL, target, core(explore_trials=1))
    secs = [made_up_secs(batch[0]) for batch in drive(context, 4, batch=1, cost_model=Oracle())]
    assert secs[0] > secs[1] > secs[2] > secs[3]


def test_a_quarter_explores_and_the_steps_are_smaller_than_a_large_batch(target):
    batches = drive(make_context(KERNEL, target, core()), 48, batch=64)
    assert [len(batch) for batch in batches] == [12, 16, 16, 4]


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
