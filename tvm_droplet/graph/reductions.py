"""Loop forms of the sums and means that are too long for float32."""

import functools
from collections.abc import Callable

from tvm import relax, te, tirx, topi

from .long_sums import sum_type
from .relax_graph import operator_of


def long_sum_rules() -> dict[str, Callable[[relax.BlockBuilder, relax.Call], relax.Expr]]:
    """Rules for ``LegalizeOps``."""
    return {"relax.sum": _reduction, "relax.mean": _reduction}


def _reduction(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    kind, name = call.args[0].ty, operator_of(call)
    if isinstance(kind.shape, relax.ShapeExpr):
        listed = range(kind.ndim) if call.attrs.axis is None else call.attrs.axis
        axes = sorted(int(axis) % kind.ndim for axis in listed)
        if sum_type(str(kind.dtype), [kind.shape[axis] for axis in axes]) != str(kind.dtype):
            settings = axes, bool(call.attrs.keepdims), name == "mean"
            return builder.call_te(_wide_sum, call.args[0], *settings, primfunc_name_hint=name)
    return call.op.get_attr("FLegalize")(builder, call)


def _wide_sum(x: te.Tensor, axes: list[int], keeps_axes: bool, is_mean: bool) -> te.Tensor:
    """The terms are widened inside the sum, so that no tensor of them is ever stored."""
    steps = {axis: te.reduce_axis((0, x.shape[axis]), "k") for axis in axes}
    kept = [axis for axis in range(x.ndim) if keeps_axes or axis not in steps]

    def total(*i: tirx.Expr) -> tirx.Expr:
        at = dict(zip(kept, i, strict=True)) | steps
        return te.sum(x(*(at[axis] for axis in range(x.ndim))).astype("float64"), [*steps.values()])

    sums = te.compute([1 if axis in steps else x.shape[axis] for axis in kept], total, name="total")
    if is_mean:
        count = functools.reduce(tirx.Mul, (x.shape[axis] for axis in axes))
        sums = topi.divide(sums, count.astype("float64"))
    return topi.cast(sums, x.dtype)
