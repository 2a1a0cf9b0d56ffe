"""Operators that take or make shapes, or move values and compute none."""

import itertools
import math

import numpy as np
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, Varies, ceil_div, is_at_most, larger, varies
from ..counts import Counts, counted
from .node import (
    DependsOnData,
    Mismatch,
    Node,
    Result,
    constant,
    constant_like,
    constant_of,
    converts,
    filled_in,
    shape_of,
)

_MOST_JOINED = 8  # copies of a row


@converts("Shape")
def _shape(node: Node) -> Result:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return counted(shape_of(node.data)[start:end], "int64")


@converts("Size")
def _size(node: Node) -> Result:
    return counted(math.prod(shape_of(node.data)), "int64")


@converts("Reshape")
def _reshape(node: Node) -> relax.Expr:
    x, shape = node.data, node.extents(1, node.attributes.get("shape", ()))
    old = shape_of(x)
    if not node.attributes.get("allowzero"):
        shape = [old[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return op.reshape(x, filled_in(shape, old))


@converts("Flatten")
def _flatten(node: Node) -> relax.Expr:
    x, axis = node.data, node.attributes.get("axis", 1)
    shape = shape_of(x)
    return op.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> relax.Expr:
    x = node.data
    if node.optional(1) is not None or "axes" in node.attributes:
        return op.squeeze(x, node.extents(1, node.attributes.get("axes", ())))
    shape = shape_of(x)
    if any(varies([size]) and not is_at_most(2, size) for size in shape):
        raise Varies  # the result's rank would differ from call to call
    return op.squeeze(x, [axis for axis, size in enumerate(shape) if size == 1])


@converts("Expand")
def _expand(node: Node) -> relax.Expr:
    x = node.data
    shape: list[Extent] = []
    from_the_end = itertools.zip_longest(shape_of(x)[::-1], node.extents(1)[::-1], fillvalue=1)
    for own, wanted in from_the_end:
        if own != wanted and 1 not in (own, wanted):
            if varies([own, wanted]):
                raise Mismatch(own, wanted)
            raise ValueError(f"an axis of size {own} cannot be expanded to {wanted}")
        shape.insert(0, own if wanted == 1 else wanted)
    return x if shape == shape_of(x) else op.broadcast_to(x, shape)


@converts("Tile")
def _tile(node: Node) -> relax.Expr:
    """Each axis gets a new one before it, along which it is broadcast."""
    x, times = node.data, node.extents(1)
    old = shape_of(x)
    new = [count * size for count, size in zip(times, old, strict=True)]
    if 0 in new:  # TVM's reshape reads a size of 0 as "the same as before"
        return op.broadcast_to(constant_like(x, 0), new)
    if old and isinstance(times[-1], int) and 1 < times[-1] <= _MOST_JOINED and old[-1] != 1:
        # Short rows are copied whole. A remainder in their index would keep them out of vectors.
        x, old[-1], times[-1] = op.concat([x] * times[-1], -1), new[-1], 1
    apart = op.reshape(x, [n for size in old for n in (1, size)])
    copies = op.broadcast_to(apart, [n for pair in zip(times, old, strict=True) for n in pair])
    return op.reshape(copies, new)


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> relax.Expr:
    given = node.attributes.get("value")
    value = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return op.broadcast_to(constant(value, value.dtype.name), node.extents(0))


@converts("Range")
def _range(node: Node) -> relax.Expr:
    formulas = [operand for operand in node.operands if isinstance(operand, Counts)]
    if not formulas:  # its numbers need not be whole
        return node.stock(node.inputs, node.attributes)
    (start,), (stop,), (step,) = (node.extents(position) for position in range(3))
    count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    steps, dtype = node.steps(larger(count, 0), start, step), formulas[0].dtype
    return steps if dtype == "int64" else op.astype(steps, dtype)


@converts("Concat")
def _concat(node: Node) -> relax.Expr:
    """A decoder's cache is empty at first."""
    parts = [part for part in node.inputs if 0 not in shape_of(part)] or node.inputs
    return parts[0] if len(parts) == 1 else node.stock(parts, node.attributes)


@converts("EyeLike")
def _eye_like(node: Node) -> relax.Expr:
    x, number = node.inputs[0], node.attributes.get("dtype")
    rows, columns = map(int, shape_of(x))
    dtype = helper.tensor_dtype_to_np_dtype(number).name if number else str(x.ty.dtype)
    return constant(np.eye(rows, columns, node.attributes.get("k", 0)), dtype)


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> relax.Expr:
    if node.attributes.get("mode") != b"CRD":
        return node.stock(node.inputs, node.attributes)
    (batch, channels, height, width), size = shape_of(node.inputs[0]), node.attributes["blocksize"]
    blocks = op.reshape(
        node.inputs[0], [batch, channels, height // size, size, width // size, size]
    )
    return node.reshape(
        op.permute_dims(blocks, [0, 1, 3, 5, 2, 4]), [batch, -1, height // size, width // size]
    )


@converts("Dropout")
def _dropout(node: Node) -> relax.Expr:
    data, ratio, training = node.inputs[0], node.optional(1), node.optional(2)
    if training is not None and constant_of(training) != np.False_ and constant_of(ratio) != 0:
        raise ValueError("dropping values at random, in training mode, is not supported")
    if node.output_count == 1:
        return data
    mask = op.ones(shape_of(data), "bool" if node.opset >= 10 else str(data.ty.dtype))
    return relax.Tuple([data, node.builder.emit(mask)])


@converts("Compress")
def _compress(node: Node) -> relax.Expr:
    x, axis = node.inputs[0], node.attributes.get("axis")
    kept = constant(np.flatnonzero(node.setting(1)), "int64")
    return node.apply(
        "Gather", node.emit(op.reshape(x, [-1])) if axis is None else x, kept, axis=axis
    )


@converts("NonMaxSuppression", "NonZero", "Unique")
def _of_unknown_length(node: Node) -> relax.Expr:
    raise DependsOnData
