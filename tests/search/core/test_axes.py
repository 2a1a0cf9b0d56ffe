import math

from hypothesis import assume, given
from hypothesis import strategies as st

from tvm_droplet.search.axes import NamedLocation, NamedTile
from tvm_droplet.search.core.axes import INLINE, ROOT, Choice, Location, Tile

factors = st.lists(st.integers(1, 24), min_size=2, max_size=5).map(tuple)


@given(factors, st.integers(1, 64), st.integers(1, 4))
def test_tile_moves_stay_factorisations_within_the_limit(tile, limit, stride):
    assume(tile[-1] <= limit)
    for moved in NamedTile(len(tile), limit, name="i").moves(tile, stride):
        assert math.prod(moved) == math.prod(tile)
        assert moved != tile and len(moved) == len(tile)
        assert min(moved) >= 1 and moved[-1] <= limit


@given(factors, st.integers(1, 4))
def test_partitioned_tiles_keep_their_inner_multiple(tile, stride):
    tile = (*tile[:-1], 4 * tile[-1])
    for moved in NamedTile(len(tile), partition=(1, 4), name="i").moves(tile, stride):
        assert math.prod(moved) == math.prod(tile)
        assert math.prod(moved[1:]) % 4 == 0


@given(factors, st.integers(1, 5000), st.integers(1, 64))
def test_refitted_tiles_factorise_the_new_extent(tile, extent, limit):
    refitted = Tile.refit(tile, extent, limit)
    assert math.prod(refitted) == extent and refitted[-1] <= limit


def test_the_innermost_tile_steps_to_the_next_divisors():
    innermost = {moved[-1] for moved in Tile(3, 64).moves((20, 10, 5), 1)}
    assert {4, 8, 10} <= innermost


def test_a_loop_of_unknown_extent_does_not_move():
    assert list(Tile(3).moves((-1, 1, 1), 1)) == []


def test_a_choice_skips_options_of_no_probability():
    assert list(Choice((0, 1, 3)).moves(1, 1)) == [0, 3]


def test_a_location_steps_over_gaps():
    assert {INLINE, ROOT, 1, 7} <= set(Location().moves(4, 1)) - {4}
    assert list(NamedLocation("b", (INLINE, ROOT, 1, 4, 7, 9)).moves(4, 1)) == [7, 1, ROOT, INLINE]
