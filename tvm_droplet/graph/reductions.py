"""Loop forms of the sums, means and norms that are too long for float32."""

import functools
from collections.abc import Callable, Sequence

from tvm import relax, te, tirx, topi

from .long_sums import sum_type
from .relax_graph import operator_of


def long_sum_rules() -> dict[str, Callable[[relax.BlockBuilder, relax.Call], relax.Expr]]:
    """Rules for ``LegalizeOps``."""
    return {"relax.sum": _reduction, "relax.mean": _reduction, "relax.nn.instance_norm": _norm}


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


def _norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs, rank = call.attrs, call.ty.ndim
    if not (attrs.center and attrs.scale):
        return call.op.get_attr("FLegalize")(builder, call)
    settings = [int(axis) % rank for axis in attrs.axes], attrs.channel_axis % rank, attrs.epsilon
    return builder.call_te(instance_norm, *call.args, *settings)


def instance_norm(
    x: te.Tensor,
    scale: te.Tensor,
    bias: te.Tensor,
    axes: list[int],
    channel_axis: int,
    epsilon: float,
) -> te.Tensor:
    """In three passes. Far from zero, a mean needs more digits than the values' own type has.

    So it is kept in two parts: the nearest such value, and the rest.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = functools.reduce(tirx.Mul, (x.shape[axis] for axis in axes)).astype("float64")

    def mean(name: str, term: Callable[[tirx.Expr, Sequence[tirx.Expr]], tirx.Expr]) -> te.Tensor:
        steps = {axis: te.reduce_axis((0, x.shape[axis]), "k") for axis in axes}

        def total(*i: tirx.Expr) -> tirx.Expr:
            at = dict(zip(kept, i, strict=True)) | steps
            value = x(*(at[axis] for axis in range(x.ndim)))
            return te.sum(term(value, i).astype("float64"), [*steps.values()])

        sums = te.compute([x.shape[axis] for axis in kept], total, name=f"{name}_sum")
        return te.compute(sums.shape, lambda *i: sums(*i) / count, name=name)

    means = mean("mean", lambda value, _: value)
    near = topi.cast(means, x.dtype)
    rest = te.compute(means.shape, lambda *i: means(*i) - near(*i).astype("float64"), name="rest")
    squares = mean("square", lambda value, i: (value - near(*i)) * (value - near(*i)))

    def factor(*i: tirx.Expr) -> tirx.Expr:
        variance = tirx.max(squares(*i) - rest(*i) * rest(*i), tirx.const(0, "float64"))
        own = scale[i[kept.index(channel_axis)]].astype("float64")
        return own / te.sqrt(variance + tirx.const(epsilon, "float64"))

    factors = te.compute(means.shape, lambda *i: factor(*i).astype(x.dtype), name="factor")
    shifts = te.compute(
        means.shape,
        lambda *i: bias[i[kept.index(channel_axis)]] - rest(*i).astype(x.dtype) * factors(*i),
        name="shift",
    )

    def normalised(*i: tirx.Expr) -> tirx.Expr:
        row = [i[axis] for axis in kept]
        return (x(*i) - near(*row)) * factors(*row) + shifts(*row)

    return te.compute(x.shape, normalised, name="normalised")
