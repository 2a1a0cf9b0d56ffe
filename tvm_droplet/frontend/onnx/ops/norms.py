"""The normalisations."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op

from ....graph.long_sums import row_sums
from ....shapes.sizes import varies
from .indexing import gather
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
    current = [node.builder.emit(op.reshape(x, [-1])) for x in _moments(node, data, axes)[1:]]
    inference = replace(
        node,
        operands=[data, scale, bias, *current],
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
    _, mean, variance = _moments(node, data, list(range(first_axis, data.ty.ndim)))
    return relax.Tuple([result, mean, op.rsqrt(op.add(variance, constant_like(data, epsilon)))])


@converts("SkipLayerNormalization")
def _skip_layer_norm(node: Node) -> relax.Expr:
    data, skip, scale = node.inputs[:3]
    terms = [value for value in (data, skip, node.optional(4)) if value is not None]
    total = node.builder.emit(functools.reduce(op.add, terms))
    return relax.Tuple([*_last_axis_norm(node, total, scale, node.optional(3)).fields, total])


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> relax.Expr:
    data, scale = node.inputs
    first_axis = node.attributes.get("axis", -1) % data.ty.ndim
    return node.builder.emit_te(
        rms_norm, data, scale, first_axis, node.attributes.get("epsilon", 1e-5)
    )


@converts("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(node: Node) -> relax.Expr:
    data, skip, scale, bias = node.padded_inputs(4)
    total = node.emit(functools.reduce(op.add, [x for x in (data, skip, bias) if x is not None]))
    epsilon = node.attributes.get("epsilon", 1e-12)
    result = node.builder.emit_te(rms_norm, total, scale, data.ty.ndim - 1, epsilon)
    squares = op.mean(op.multiply(total, total), -1, keepdims=True)
    inverse = node.emit(op.rsqrt(op.add(squares, constant_like(data, epsilon))))
    return relax.Tuple([result, op.zeros_like(inverse), inverse, total])


@converts("LpNormalization")
def _lp_norm(node: Node) -> relax.Expr:
    x, axis = node.inputs[0], node.attributes.get("axis", -1)
    if node.attributes.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(op.multiply(x, x), axis, keepdims=True))
    return op.where(op.equal(norm, zero := constant_like(x, 0)), zero, op.divide(x, norm))


@converts("EmbedLayerNormalization")
def _embed_layer_norm(node: Node) -> relax.Expr:
    ids, segment_ids, words, positions, segments, scale, bias = node.inputs[:7]
    batch, length = shape_of(ids)
    mask, position_ids = node.optional(7), node.optional(8)
    if position_ids is None:
        position_ids = node.steps(length)
    lookups = (words, ids), (positions, position_ids), (segments, segment_ids)
    # Its indices do not count from the end, and so a negative one must stay outside the table.
    rows = [gather(node, table, at, wraps=False) for table, at in lookups if at is not None]
    total = node.builder.emit(functools.reduce(op.add, rows))
    if mask is None:
        counts = op.zeros([batch], "int32")
    else:
        counts = op.sum(op.astype(op.equal(mask, constant_like(mask, 1)), "int32"), axis=1)
    return relax.Tuple([_last_axis_norm(node, total, scale, bias)[0], counts, total])


def _last_axis_norm(
    node: Node, data: relax.Expr, scale: relax.Expr, bias: relax.Expr | None
) -> relax.Tuple:
    settings = {"epsilon": node.attributes.get("epsilon", 1e-12), "tvm_custom": {"num_outputs": 3}}
    return _layer_norm(replace(node, operands=[data, scale, bias], attributes=settings))


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> relax.Expr:
    """See `graph.reductions` for its loops."""
    data, scale, bias = node.inputs
    axes, epsilon = list(range(2, data.ty.ndim)), node.attributes.get("epsilon", 1e-5)
    return op.nn.instance_norm(data, scale, bias, 1, axes, epsilon)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(node: Node) -> relax.Expr:
    data = node.inputs[0]
    axes = [axis % data.ty.ndim for axis in node.attributes.get("axes", (0, 2, 3))]
    centred, _, variance = _moments(node, data, axes)
    return op.divide(centred, op.add(op.sqrt(variance), constant_like(data, 1e-9)))


def _moments(node: Node, data: relax.Expr, axes: list[int]) -> list[relax.Expr]:
    """The values less their mean, that mean, and the variance.

    A first mean is only as exact as a float of its size, which far from zero may be coarser than
    the values' spread. So the distances from it are summed too, and correct it.
    """
    emit = node.builder.emit
    origin = emit(op.mean(data, axes, keepdims=True))
    near = emit(op.subtract(data, origin))
    offset = emit(op.mean(near, axes, keepdims=True))
    centred = emit(op.subtract(near, offset))
    variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
    return [centred, emit(op.add(origin, offset)), emit(variance)]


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
    """Normalise with a corrected mean, as `_moments` does.

    ``scale`` and ``bias`` broadcast against ``x``.
    """
    rough = row_sums("rough", x, first_axis, lambda value, _: value)

    def near(value: tirx.Expr, row: tuple) -> tirx.Expr:
        return value - _mean_from(rough(*row), x, first_axis)

    offsets = row_sums("offsets", x, first_axis, near)

    def centred(value: tirx.Expr, row: tuple) -> tirx.Expr:
        return near(value, row) - _mean_from(offsets(*row), x, first_axis)

    normalised = _over_root_mean_square(x, first_axis, centred, epsilon)
    return topi.add(topi.multiply(normalised, scale), bias)


def rms_norm(x: te.Tensor, scale: te.Tensor, first_axis: int, epsilon: float) -> te.Tensor:
    return topi.multiply(_over_root_mean_square(x, first_axis, lambda v, _: v, epsilon), scale)


def _over_root_mean_square(
    x: te.Tensor, first_axis: int, term: Callable[[tirx.Expr, tuple], tirx.Expr], epsilon: float
) -> te.Tensor:
    squares = row_sums("squares", x, first_axis, lambda v, row: term(v, row) * term(v, row))
    inverse = te.compute(
        squares.shape,
        lambda *i: te.rsqrt(_mean_from(squares(*i), x, first_axis) + tirx.const(epsilon, x.dtype)),
        name="inverse",
    )
    return te.compute(
        x.shape,
        lambda *i: term(x(*i), i[:first_axis]) * inverse(*i[:first_axis]),
        name="normalised",
    )


def _mean_from(total: tirx.Expr, x: te.Tensor, first_axis: int) -> tirx.Expr:
    return (total * _share_of_each(x.shape[first_axis:], str(total.ty))).astype(x.dtype)


def _share_of_each(extents: Sequence[tirx.Expr], dtype: str) -> tirx.Expr:
    if varies(extents):
        return tirx.const(1.0, dtype) / functools.reduce(tirx.Mul, extents).astype(dtype)
    return tirx.const(1.0 / math.prod(map(int, extents)), dtype)
