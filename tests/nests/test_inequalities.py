"""The test of inequalities may say "perhaps" wrongly, but never "no"."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet.loops.nests.inequalities import ONE, combined, may_hold

FORMS = st.fixed_dictionaries({x: st.integers(-4, 4) for x in ("a", "b", "c", ONE)})
BOX = [{x: sign, ONE: 3} for x in "abc" for sign in (1, -1)]


@given(st.lists(FORMS, max_size=2), st.lists(FORMS, max_size=4))
def test_it_never_denies_a_solution(zeros, others):
    def value(form, point):
        return form[ONE] + sum(form[x] * n for x, n in zip("abc", point, strict=True))

    has_solution = any(
        all(value(x, point) == 0 for x in zeros) and all(value(x, point) >= 0 for x in others)
        for point in itertools.product(range(-3, 4), repeat=3)
    )
    cleaned = ([combined((1, form)) for form in side] for side in (zeros, others + BOX))
    assert may_hold(*cleaned) or not has_solution


def test_it_sees_triangles_parities_and_flattened_rows():
    assert not may_hold([], [{"a": 1, "b": -1, ONE: -1}, {"b": 1, "c": -1}, {"c": 1, "a": -1}])
    assert not may_hold([{"a": 2, "b": -2, ONE: 1}], [])
    assert not may_hold([{"a": 10, "b": 1}], [{"a": 1, ONE: -1}, {"b": 1, ONE: 9}])
    assert may_hold([{"a": 10, "b": 1}], [{"a": 1, ONE: -1}, {"b": 1, ONE: 10}])
