"""Sums that stay exact at any length."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..shapes.ranges import largest_checked
from ..shapes.sizes import is_ranged, size_of

#: A sum in float32 drops every term that is under 2**-24 of it. Up to this many terms that loses
#: at most 2.4e-4, and usually a hundredth of that.
_LONGEST_IN_FLOAT32 = 1 << 12


def sum_type(dtype: str, extents: Sequence[tirx.Expr]) -> str:
    """The type in which to add up values along axes of these extents."""
    if dtype != "float32":
        return dtype
    if not all(isinstance(extent, tirx.IntImm) or is_ranged(extent) for extent in extents):
        return "float64"
    terms = math.prod(largest_checked([size_of(extent)])[0] for extent in extents)
    return "float64" if terms > _LONGEST_IN_FLOAT32 else dtype


def row_sums(
    name: str, x: te.Tensor, first_axis: int, term: Callable[[tirx.Expr, tuple], tirx.Expr]
) -> te.Tensor:
    """Over the axes from `first_axis` on, in their `sum_type`. `term` takes a value and its row."""
    rows, extents = x.shape[:first_axis], x.shape[first_axis:]
    dtype = sum_type(str(x.dtype), extents)
    axes = [te.reduce_axis((0, extent), name="k") for extent in extents]
    return te.compute(
        rows, lambda *i: te.sum(term(x(*i, *axes), i).astype(dtype), axis=axes), name=name
    )
