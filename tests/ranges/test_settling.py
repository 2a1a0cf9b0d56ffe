"""What users say of sizes, and the formulas that follow."""

import itertools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet import InputError
from tvm_droplet.frontend.onnx.inputs import inputs_of
from tvm_droplet.runtime.dimensions import Dimension, evaluate
from tvm_droplet.shapes.ranges import awkward_sizes, ends, fitted_sizes, ladder, tuned_sizes
from tvm_droplet.shapes.settling import settle
from tvm_droplet.shapes.sizes import Variable, Varies, is_at_most, larger, size_of, smaller

DECODER = {
    "ids": ["batch", "sequence"],
    "mask": ["batch", "past + sequence"],
    "cache": ["batch", 4, "past"],
}
A, B = Variable(0, 1, 3, 6), Variable(1, 0, 2, 5)


@pytest.mark.parametrize(
    "shapes",
    [
        {"ids": (1, range(1, 9)), "cache": (1, 4, "0..31")},
        {"ids": "1x1..8", "past": range(32)},
        {"sequence": "1..8", "past": ("0..31",), "batch": 1},
        {"sequence": "1..8", "past": "0..31", "batch": "1..1"},
    ],
)
def test_ranges_by_input_or_by_dimension(shapes):
    settled = settle(DECODER, shapes, {})
    assert settled.shapes["mask"] == (1, ("+", "past", "sequence"))
    assert [(x.name, x.least, x.most) for x in settled.dimensions] == [
        ("sequence", 1, 8),
        ("past", 0, 31),
    ]


def test_a_misnamed_dimension_is_given_by_others():
    declared = {**DECODER, "mask": ["batch", "past + 1"]}
    shapes = {"sequence": 3, "past": "0..9", "past + 1": "past+sequence"}
    assert settle(declared, shapes, {}).shapes["mask"] == (1, ("+", "past", 3))


def test_a_question_mark_or_a_number_is_no_shared_name(make_model):
    graph = make_model([], {"x": ["?", 3, "?"], "z": ["?", 3], "w": ["2"]}).graph
    specs, _ = inputs_of(graph, {"x": (4, 3, 8)}, {})
    assert [spec.shape for spec in specs] == [(4, 3, 8), (1, 3), (1,)]


def test_the_users_arrays_give_the_usual_sizes_and_fix_the_rest():
    settled = settle(DECODER, {"past": "0..31"}, {"ids": (2, 5), "cache": (2, 4, 7)})
    assert settled.shapes["ids"] == (2, 5)
    assert settled.dimensions == (Dimension("past", 0, 31, 1, 7),)


@pytest.mark.parametrize(
    ("shapes", "typical", "reason"),
    [
        ({"sequenze": "1..8"}, {}, "no input 'sequenze'.*'batch', 'sequence'"),
        ({"sequence": "8..1"}, {}, "must go up"),
        ({"sequence": range(2**70)}, {}, "must end below"),
        ({"sequence": "1..8:0"}, {}, "multiple of its step"),
        ({"sequence": "3..32:8"}, {}, "start on a multiple"),
        ({"sequence": "1..."}, {}, "no size of dimension 'sequence'"),
        ({"sequence": (1, 8)}, {}, "one size or range"),
        ({"sequence": "1..8"}, {}, r"dynamic dimensions \(past, past \+ sequence\)|\(past\)"),
        (
            {"sequence": "1..8", "ids": (1, "1..9")},
            {},
            r"'sequence' is given as both 1..8 and 1..9",
        ),
        ({"cache": (1, "1..4", 3)}, {}, "1x1..4x3 for input 'cache' contradicts"),
        ({"sequence": "past", "past": "sequence"}, {}, "in terms of itself"),
        ({"sequence": "past+one"}, {}, "nor a sum"),
        ({"sequence": "1..8", "past": 3}, {"past": 3}, "no dimension with a range"),
        (
            {"sequence": "1..8", "past": 3},
            {"sequence": [4, 9]},
            "'sequence' is 9 among its typical",
        ),
    ],
)
def test_what_cannot_be_meant(shapes, typical, reason):
    with pytest.raises(InputError, match=reason):
        settle(DECODER, shapes, {}, typical)


def test_typical_sizes_are_tuned_and_far_ones_still_get_settings():
    dimensions = settle({"x": ["n"]}, {"n": "1..512"}, {}, {"n": [32, 16]}).dimensions
    assert tuned_sizes(dimensions) == [{"n": 16}, {"n": 32}]
    assert [x["n"] for x in fitted_sizes(dimensions)] == [16, 32, 1, 512]


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(1, 99), st.sampled_from([1, 8])),
        min_size=1,
        max_size=3,
    )
)
def test_all_chosen_sizes_are_in_range(spans):
    shapes = {f"n{i}": range(a * s, (a + n) * s + 1, s) for i, (a, n, s) in enumerate(spans)}
    dimensions = settle({"x": list(shapes)}, shapes, {}).dimensions
    points = [*fitted_sizes(dimensions), *ends(dimensions), *awkward_sizes(dimensions, 0)]
    for name, sizes in shapes.items():
        assert {sizes[0], sizes[-1]} <= {point[name] for point in points} <= set(sizes)
    assert all(set(ladder(x)) <= set(x.sizes) for x in dimensions)


def test_the_check_has_sizes_that_are_odd_and_untuned():
    dimensions = settle({"x": ["h", "w"]}, {"h": "1..1024", "w": "1..1024"}, {}).dimensions
    *near, _drawn, _round, _equal = awkward_sizes(dimensions, 0)
    assert near == [{"h": h, "w": w} for h, w in [(3, 5), (5, 7), (11, 13), (29, 31), (191, 193)]]


_RULES = [operator.add, operator.sub, operator.mul, smaller, larger]
_TREES = st.recursive(
    st.sampled_from([A, B, 1, 2, 7]),
    lambda parts: (
        st.tuples(st.sampled_from(_RULES), parts, parts)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]), parts, st.sampled_from([2, 3])
        )
    ),
    max_leaves=5,
)


def _value(tree, leaf):
    if isinstance(tree, Variable):
        return leaf(tree)
    return tree if isinstance(tree, int) else tree[0](*(_value(x, leaf) for x in tree[1:]))


@given(_TREES, _TREES)
def test_sizes_compute_and_compare_as_numbers_do(first, second):
    a, b = (_value(tree, lambda x: size_of(x.var)) for tree in (first, second))
    for point in itertools.product(range(A.least, A.most + 1), range(B.least, B.most + 1)):
        x, y = (_value(tree, lambda v, point=point: point[v.number]) for tree in (first, second))
        assert evaluate(getattr(a, "formula", a), {A.name: point[0], B.name: point[1]}) == x
        assert x <= y or not is_at_most(a, b)
        assert x == y or a != b


def test_a_comparison_that_the_ranges_leave_open_raises():
    size = size_of(A.var)
    assert size > 0 and size <= 6 and size != 3
    for question in (lambda: size > 3), (lambda: int(size)):
        with pytest.raises(Varies):
            question()
