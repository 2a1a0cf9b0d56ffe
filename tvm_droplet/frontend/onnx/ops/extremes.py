"""The largest and smallest values, and their places.

TVM starts from the lowest finite number, and so overlooks a row of -inf. `verify.nan` mends that
after scheduling, but cannot where the threads of a GPU share a row.
"""

import math

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts, shape_of


@converts("ReduceMax", "ReduceMin")
def _extreme(node: Node) -> relax.Expr:
    x, *axes = node.inputs
    if str(x.ty.dtype) == "bool":
        return op.astype(
            node.stock([node.emit(op.astype(x, "uint8")), *axes], node.attributes), "bool"
        )
    finite = node.builder.emit(node.stock(node.inputs, node.attributes))
    if "float" not in str(x.ty.dtype):
        return finite
    sign = -1 if node.operator == "ReduceMax" else 1
    mask = constant_like(x, sign * np.inf)
    flags = op.where(op.equal(x, mask), constant_like(x, sign), constant_like(x, -sign))
    all_masked = node.stock([node.builder.emit(flags), *axes], node.attributes)
    return op.where(op.equal(all_masked, constant_like(x, sign)), mask, finite)


@converts("ReduceLogSumExp")
def _log_sum_exp(node: Node) -> relax.Expr:
    """TVM subtracts the maximum, and so makes NaN of an infinite one."""
    x, given = node.inputs[0], constant_of(node.optional(1))
    axes = list(node.attributes.get("axes", () if given is None else given.tolist()))
    if "float" not in str(x.ty.dtype) or (not axes and node.attributes.get("noop_with_empty_axes")):
        return node.stock(node.inputs, node.attributes)
    most = float(ml_dtypes.finfo(str(x.ty.dtype)).max)
    peak = node.emit(op.clip(op.max(x, axes or None, keepdims=True), -most, most))
    total = op.sum(op.exp(op.subtract(x, peak)), axes or None, keepdims=True)
    result = op.add(op.log(total), peak)
    return result if node.attributes.get("keepdims", 1) else op.squeeze(result, axes or None)


@converts("TopK")
def _top_k(node: Node) -> relax.Expr:
    """A NaN counts as the largest. It would leave TVM's sort with no order at all."""
    x, *count = node.inputs
    if "float" not in str(x.ty.dtype):
        return node.stock(node.inputs, node.attributes)
    keys = node.builder.emit(op.where(op.isnan(x), constant_like(x, np.inf), x))
    places = node.builder.emit(node.builder.emit(node.stock([keys, *count], node.attributes))[1])
    values = op.gather_elements(x, places, node.attributes.get("axis", -1) % x.ty.ndim)
    return relax.Tuple([values, places])


@converts("ArgMax", "ArgMin")
def _place_of_extreme(node: Node) -> relax.Expr:
    x, is_last = node.inputs[0], bool(node.attributes.get("select_last_index"))
    axis = node.attributes.get("axis", 0) % x.ty.ndim
    places = node.builder.emit_te(arg_extreme, x, axis, node.operator == "ArgMax", is_last)
    return places if node.attributes.get("keepdims", 1) else op.squeeze(places, [axis])


@converts("Hardmax")
def _hardmax(node: Node) -> relax.Expr:
    x = rows = node.inputs[0]
    axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1) % x.ty.ndim
    if node.opset < 13:
        rows = node.builder.emit(
            op.reshape(x, [*shape_of(x)[:axis], math.prod(shape_of(x)[axis:])])
        )
    places = node.builder.emit_te(arg_extreme, rows, axis, True, False)
    steps = np.arange(shape_of(rows)[axis]).reshape([-1] + [1] * (rows.ty.ndim - axis - 1))
    hits = op.equal(places, constant_like(places, steps))
    return op.reshape(op.astype(hits, str(x.ty.dtype)), shape_of(x))


def arg_extreme(x: te.Tensor, axis: int, is_max: bool, is_last: bool) -> te.Tensor:
    """As in ONNX Runtime, a NaN counts only at the start of a row, where nothing replaces it."""
    shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
    j, k = (te.reduce_axis((0, x.shape[axis]), name=name) for name in "jk")
    is_float = "float" in str(x.dtype)

    def at(row: tuple, position: tirx.Expr) -> tirx.Expr:
        return x(*row[:axis], position, *row[axis + 1 :])

    if is_float:
        worst = tirx.const(-math.inf if is_max else math.inf, x.dtype)
        better = tirx.GT if is_max else tirx.LT
        keep = te.comm_reducer(lambda a, b: tirx.Select(better(b, a), b, a), lambda _: worst)
    else:
        keep = te.max if is_max else te.min
    best = te.compute(shape, lambda *i: keep(at(i, j), axis=j), name="best")

    def place(*i: tirx.Var) -> tirx.Expr:
        is_match = tirx.EQ(at(i, k), best(*i))
        if is_float:
            is_match = tirx.Select(tirx.isnan(at(i, 0)), tirx.EQ(k, k * 0), is_match)
        none = tirx.const(0, "int64") if is_last else x.shape[axis].astype("int64")
        return (te.max if is_last else te.min)(tirx.Select(is_match, k.astype("int64"), none), k)

    return te.compute(shape, lambda *i: place(*i), name="place")
