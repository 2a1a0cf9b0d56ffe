"""The normalisations."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts, shape_of


@converts("BatchNormalization")
def _batch_norm(node: Node) -> relax.Expr:
    """What is left of these after folding follows no convolution: a scale and a shift."""
    if node.attributes.get("training_mode"):
        return _batch_norm_in_training(node)
    data, *statistics = node.inputs
    per_channel = [1, -1] + [1] * (data.ty.ndim - 2)
    epsilon = node.attributes.get("epsilon", 1e-5)
    known = [array for array in map(constant_of, statistics) if array is not None]
    if len(known) == len(statistics):
        scale, bias, mean, variance = (a.astype("float64").reshape(per_channel) for a in known)
        factor = scale / np.sqrt(variance + epsilon)
        return op.add(
            op.multiply(data, constant_like(data, factor)),
            constant_like(data, bias - mean * factor),
        )
    scale, bias, mean, variance = (op.reshape(value, per_channel) for value in statistics)
    factor = op.divide(scale, op.sqrt(op.add(variance, constant_like(data, epsilon))))
    return op.add(op.multiply(op.subtract(data, mean), factor), bias)


def _batch_norm_in_training(node: Node) -> relax.Expr:
    """Normalise by the batch's own statistics, and update the running ones."""
    data, scale, bias, *running = node.inputs
    axes = [0, *range(2, data.ty.ndim)]
    current = [node.builder.emit(statistic(data, axes)) for statistic in (op.mean, op.variance)]
    inference = replace(
        node,
        inputs=[data, scale, bias, *current],
        attributes=node.attributes | {"training_mode": 0},
    )
    momentum = node.attributes.get("momentum", 0.9)
    updated = [
        op.add(
            op.multiply(old, constant_like(old, momentum)),
            op.multiply(new, constant_like(new, 1 - momentum)),
        )
        for old, new in zip(running, current, strict=True)
    ]
    return relax.Tuple([_batch_norm(inference), *updated])


@converts("LayerNormalization")
def _layer_norm(node: Node) -> relax.Expr:
    data, scale, bias = node.inputs[0], node.inputs[1], node.optional(2)
    first_axis = node.attributes.get("axis", -1) % data.ty.ndim
    epsilon = node.attributes.get("epsilon", 1e-5)
    bias = constant_like(data, 0) if bias is None else bias
    result = node.builder.emit_te(layer_norm, data, scale, bias, first_axis, epsilon)
    if node.output_count == 1:
        return result
    axes = list(range(first_axis, data.ty.ndim))
    variance = op.add(op.variance(data, axes, keepdims=True), constant_like(data, epsilon))
    return relax.Tuple([result, op.mean(data, axes, keepdims=True), op.rsqrt(variance)])


@converts("LRN")
def _local_response_norm(node: Node) -> relax.Expr:
    """Made of operators that follow their input's layout, which TVM's form does not."""
    data, size = node.inputs[0], node.attributes["size"]
    alpha, beta = node.attributes.get("alpha", 1e-4), node.attributes.get("beta", 0.75)
    channels = shape_of(data)[1]
    squares = node.builder.emit(op.multiply(data, data))
    # A constant in its place would impose its own layout on the concatenation.
    zeros = node.builder.emit(
        op.minimum(op.strided_slice(squares, [1], [0], [1]), constant_like(data, 0))
    )
    parts = [zeros] * ((size - 1) // 2) + [squares] + [zeros] * (size // 2)
    padded = node.builder.emit(op.concat(parts, axis=1))
    shifted = [op.strided_slice(padded, [1], [start], [start + channels]) for start in range(size)]
    mean = op.multiply(functools.reduce(op.add, shifted), constant_like(data, alpha / size))
    base = node.builder.emit(op.add(mean, constant_like(data, node.attributes.get("bias", 1.0))))
    if beta == 0.75:  # Square roots vectorise, and a call of pow does not.
        return op.divide(data, op.sqrt(op.multiply(base, op.sqrt(base))))
    return op.divide(data, op.power(base, constant_like(data, beta)))


def layer_norm(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor, first_axis: int, epsilon: float
) -> te.Tensor:
    """Normalise in two passes. ``scale`` and ``bias`` broadcast against ``x``."""
    rows, extents = x.shape[:first_axis], x.shape[first_axis:]
    share = tirx.const(1.0 / math.prod(map(int, extents)), x.dtype)

    def row_sums(name: str, term: Callable[[tirx.Expr, tuple], tirx.Expr]) -> te.Tensor:
        axes = [te.reduce_axis((0, extent), name="k") for extent in extents]
        return te.compute(rows, lambda *i: te.sum(term(x(*i, *axes), i), axis=axes), name=name)

    total = row_sums("total", lambda value, _: value)
    squares = row_sums(
        "squares", lambda value, i: (value - total(*i) * share) * (value - total(*i) * share)
    )
    inverse_deviation = te.compute(
        rows,
        lambda *i: te.rsqrt(squares(*i) * share + tirx.const(epsilon, x.dtype)),
        name="inverse_deviation",
    )
    normalised = te.compute(
        x.shape,
        lambda *i: (x(*i) - total(*i[:first_axis]) * share) * inverse_deviation(*i[:first_axis]),
        name="normalised",
    )
    return topi.add(topi.multiply(normalised, scale), bias)
