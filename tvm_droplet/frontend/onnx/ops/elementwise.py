"""Converters for the ONNX operators that TVM gets wrong, or imports in a form that fuses badly."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from ....compiler.legalize import layer_norm
from . import indexing as onnx_indexing
from . import windows as onnx_windows
from .node import Node, constant, constant_like, constant_of, shape_of


def _shape(node: Node) -> relax.Expr:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return constant(shape_of(node.inputs[0])[start:end], "int64")


def _reshape(node: Node) -> relax.Expr:
    wanted = constant_of(node.optional(1))
    if wanted is not None and node.attributes.get("allowzero") and 0 in wanted:
        # There are no elements to move, and TVM would take the 0 to mean "as before".
        return node.builder.emit_te(
            lambda x: te.compute(wanted.tolist(), lambda *_: tvm.tirx.const(0, x.dtype)),
            node.inputs[0],
            primfunc_name_hint="empty",
        )
    return node.stock(node.inputs, node.attributes)


def _pairwise(combine: Callable[[relax.Expr, relax.Expr], relax.Expr], node: Node) -> relax.Expr:
    return functools.reduce(combine, node.inputs)


def _mean(node: Node) -> relax.Expr:
    return op.divide(_pairwise(op.add, node), constant_like(node.inputs[0], len(node.inputs)))


def _dropout(node: Node) -> relax.Expr:
    data, ratio, training = node.inputs[0], node.optional(1), node.optional(2)
    if training is not None and constant_of(training) != np.False_ and constant_of(ratio) != 0:
        raise ValueError("dropping values at random, in training mode, is not supported")
    if node.output_count == 1:
        return data
    mask = op.ones(shape_of(data), "bool" if node.opset >= 10 else str(data.ty.dtype))
    return relax.Tuple([data, node.builder.emit(mask)])


def _clip(node: Node) -> relax.Expr:
    result = node.inputs[0]
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = constant_like(node.inputs[0], node.attributes[name])
        if bound is not None:
            result = limit(result, bound)
    return result


# TVM's forms of the next three would transpose an image to channels first and back.


def _leaky_relu(node: Node) -> relax.Expr:
    x = node.inputs[0]
    zero, slope = constant_like(x, 0), constant_like(x, node.attributes.get("alpha", 0.01))
    return op.add(op.maximum(x, zero), op.multiply(op.minimum(x, zero), slope))


def _hard_sigmoid(node: Node, default_slope: float = 0.2) -> relax.Expr:
    x = node.inputs[0]
    slope = constant_like(x, node.attributes.get("alpha", default_slope))
    line = op.add(op.multiply(x, slope), constant_like(x, node.attributes.get("beta", 0.5)))
    return op.minimum(op.maximum(line, constant_like(x, 0)), constant_like(x, 1))


def _hard_swish(node: Node) -> relax.Expr:
    return op.multiply(node.inputs[0], _hard_sigmoid(node, default_slope=1 / 6))


def _is_inf(node: Node) -> relax.Expr:
    x = node.inputs[0]
    # Nothing equals NaN, so it stands for a sign that is not to be detected.
    high = np.inf if node.attributes.get("detect_positive", 1) else np.nan
    low = -np.inf if node.attributes.get("detect_negative", 1) else np.nan
    return op.logical_or(op.equal(x, constant_like(x, high)), op.equal(x, constant_like(x, low)))


def _pow(node: Node) -> relax.Expr:
    base, exponent = node.inputs
    known = constant_of(exponent)
    if known is not None and known.size == 1 and known.ndim <= base.ty.ndim:
        power = known.item()
        if power in (1, 2, 3, 4):
            return functools.reduce(op.multiply, [base] * int(power))
    dtype = str(base.ty.dtype)
    working = dtype if "float" in dtype else "float64"
    return op.astype(op.power(op.astype(base, working), op.astype(exponent, working)), dtype)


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


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    **onnx_indexing.CONVERTERS,
    "AveragePool": onnx_windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Conv": onnx_windows.conv,
    "ConvTranspose": onnx_windows.conv_transpose,
    "Dropout": _dropout,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "IsInf": _is_inf,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _leaky_relu,
    "Max": functools.partial(_pairwise, op.maximum),
    "MaxPool": onnx_windows.max_pool,
    "Mean": _mean,
    "Min": functools.partial(_pairwise, op.minimum),
    "Pow": _pow,
    "Reshape": _reshape,
    "Shape": _shape,
    "Sum": functools.partial(_pairwise, op.add),
}
