"""Operators that move values, and compute none."""

from typing import Any

import numpy as np
from onnx import helper
from tvm import relax
from tvm.relax import op

from .node import DependsOnData, Node, along, constant, constant_of, converts, shape_of


@converts("Shape")
def _shape(node: Node) -> relax.Expr:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return constant(shape_of(node.inputs[0])[start:end], "int64")


@converts("Reshape")
def _reshape(node: Node) -> relax.Expr:
    if node.optional(1) is not None:
        node.setting(1)
    return node.stock(node.inputs, node.attributes)


@converts("Concat")
def _concat(node: Node) -> relax.Expr:
    """A decoder's cache is empty at first."""
    parts = [part for part in node.inputs if 0 not in shape_of(part)] or node.inputs
    return parts[0] if len(parts) == 1 else node.stock(parts, node.attributes)


@converts("EyeLike")
def _eye_like(node: Node) -> relax.Expr:
    x, number = node.inputs[0], node.attributes.get("dtype")
    rows, columns = shape_of(x)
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


@converts("Pad")
def _pad(node: Node) -> relax.Expr:
    """TVM's takes neither axes, nor negative amounts, nor a filler that is not constant."""
    if node.opset < 11:
        return node.stock(node.inputs, node.attributes)
    x, mode = node.inputs[0], node.attributes.get("mode", b"constant").decode()
    pads = np.zeros((2, x.ty.ndim), "int64")
    pads[:, node.setting(3, slice(None))] = np.reshape(node.setting(1), (2, -1))
    added, removed = np.maximum(pads, 0), np.maximum(-pads, 0)
    if mode == "constant":  # what is removed at one end may reach into the other's filling
        return _cropped(node, _padded(node, x, added, mode), removed)
    return _padded(node, _cropped(node, x, removed), added, mode)


def _cropped(node: Node, x: relax.Expr, amounts: np.ndarray) -> relax.Expr:
    if not amounts.any():
        return x
    starts, stops = amounts[0].tolist(), (shape_of(x) - amounts[1]).tolist()
    return node.emit(op.strided_slice(x, list(range(x.ty.ndim)), starts, stops))


def _padded(node: Node, x: relax.Expr, pads: np.ndarray, mode: Any) -> relax.Expr:
    filler, rank = node.optional(2), x.ty.ndim
    if mode == "constant" and (filler is None or constant_of(filler) is not None):
        return node.stock([x, constant(pads.ravel(), "int64"), filler], node.attributes)
    for axis in np.flatnonzero(pads.any(0)).tolist():
        numbers = np.pad(np.arange(1, shape_of(x)[axis] + 1), pads[:, axis], mode)
        x = node.emit(op.take(x, constant(numbers - 1, "int64"), axis, mode="clip"))
        if mode == "constant":
            is_inside = constant((numbers > 0).reshape(along(axis, rank)), "bool")
            x = node.emit(op.where(is_inside, x, op.reshape(filler, [])))
    return x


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
