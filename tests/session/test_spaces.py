"""From the sizes that were seen to those that a part is compiled for."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet.parts.spaces import space_of, widened
from tvm_droplet.session.padding import groups_of

TEXT = {("ids", 0): "batch", ("ids", 1): "length", ("mask", 0): "", ("mask", 1): "total"}


def wide(calls, labels, runs=lambda _: True, growth=1e9, given=None):
    return widened(space_of(calls, [], labels), growth, runs, given or {})


def test_equal_sizes_are_tied_along_one_axis_and_not_across_axes():
    space = space_of([{"ids": (8, 8), "mask": (8, 8)}], [], TEXT)
    assert space.shapes == {"ids": ("batch", "length"), "mask": ("batch", "length")}


def test_a_second_call_shows_a_decoders_sum():
    calls = [
        {"ids": (1, 5), "keys": (1, 0), "mask": (1, 5)},
        {"ids": (1, 1), "keys": (1, 5), "mask": (1, 6)},
    ]
    space = space_of(calls, [], TEXT | {("keys", 1): "past"})
    assert space.at({"batch": 2, "length": 3, "past": 40})["mask"] == (2, 43)


def test_an_inner_size_follows_another_by_a_factor_but_not_on_two_points():
    calls = [{"frames": (n, 7), "samples": (120 * n + 1,)} for n in (10, 13, 21)]
    space = space_of(calls[:1], calls[1:], {})
    assert space.at({"axis0": 2}) == {"frames": (2, 7), "samples": (241,)}
    assert len(space_of(calls[:1], calls[1:2], {}).ranges) == 2


def test_a_range_ends_where_the_model_does_and_has_its_step():
    def runs(shapes):
        (size,) = shapes["x"]
        return size % 32 == 0 and 64 <= size <= 700

    assert wide([{"x": (224,)}], {("x", 0): "n"}, runs).ranges == {"n": range(64, 673, 32)}
    only = wide([{"x": (7,)}], {("x", 0): "n"}, lambda shapes: shapes["x"] == (7,))
    assert only.ranges == {"n": range(7, 8)}


def test_a_slow_model_gets_a_shorter_range_and_the_users_own_is_kept():
    call, labels = [{"x": (100,)}], {("x", 0): "n"}
    assert wide(call, labels).ranges["n"][-1] == 2048
    assert wide(call, labels, growth=0.1).ranges["n"][-1] == 200
    assert wide(call, labels, given={("x", 0): range(50, 121)}).ranges["n"] == range(50, 121)


@pytest.mark.parametrize(("growth", "most"), [(1e9, 3), (0.1, 12)])
def test_ever_larger_calls_need_few_ranges(growth, most):
    calls, sizes = [], range(0)
    for size in range(1, 5000):
        if size not in sizes:
            calls.append({"x": (size,)})
            sizes = wide(calls, {("x", 0): "n"}, growth=growth).ranges["n"]
    assert len(calls) <= most


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 4), min_size=1, max_size=4))
def test_a_space_takes_every_call_that_it_was_made_from(sizes):
    calls = [{"ids": x[:2], "mask": x[2:]} for x in sizes]
    space = wide(calls, TEXT)
    for number, call in enumerate(calls):
        point = {name: column[number] for name, column in space.seen.items()}
        assert space.at(point) == call
        for variant in space, space.narrowed():
            assert all(size in variant.ranges[name] for name, size in point.items())


@given(st.lists(st.integers(1, 60), min_size=1, max_size=7))
def test_no_other_batches_of_rows_cost_less(lengths):
    def cost(groups):
        return sum(32 + len(group) * max(group) for group in groups)

    groups, ordered = groups_of(lengths, 32), sorted(lengths)
    assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
    inner = range(1, len(lengths))
    cuts = (x for count in range(len(lengths)) for x in itertools.combinations(inner, count))
    others = ([ordered[a:b] for a, b in itertools.pairwise([0, *x, len(lengths)])] for x in cuts)
    assert cost([[lengths[row] for row in group] for group in groups]) == min(map(cost, others))
