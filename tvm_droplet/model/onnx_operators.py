"""Converters for the ONNX operators that TVM gets wrong, or imports in a form that fuses badly."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from tvm_droplet.model import onnx_windows
from tvm_droplet.model.legalize import layer_norm
from tvm_droplet.model.onnx_node import Node, constant, constant_like, constant_of, shape_of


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
    """Work with the channels last, where the window is contiguous."""
    data, size = node.inputs[0], node.attributes["size"]
    alpha, beta = node.attributes.get("alpha", 1e-4), node.attributes.get("beta", 0.75)
    bias = node.attributes.get("bias", 1.0)

    def lrn(x: te.Tensor) -> te.Tensor:
        others = [0] * (len(x.shape) - 1)
        squares = tvm.topi.nn.pad(x * x, [*others, (size - 1) // 2], [*others, size // 2])
        k = te.reduce_axis((0, size), name="k")
        total = te.compute(x.shape, lambda *i: te.sum(squares(*i[:-1], i[-1] + k), k), name="total")

        def normalised(*i: tvm.tirx.Var) -> tvm.tirx.Expr:
            base = total(*i) * (alpha / size) + bias
            # Square roots vectorise, and a call of pow does not.
            if beta == 0.75:
                return x(*i) / te.sqrt(base * te.sqrt(base))
            return x(*i) / te.power(base, beta)

        return te.compute(x.shape, normalised, name="normalised")

    rank = data.ty.ndim
    channels_last = node.builder.emit(op.permute_dims(data, [0, *range(2, rank), 1]))
    result = node.builder.emit_te(lrn, channels_last)
    return op.permute_dims(result, [0, rank - 1, *range(1, rank - 1)])


def _gather(node: Node) -> relax.Expr:
    data, indices = node.inputs
    axis = node.attributes.get("axis", 0) % data.ty.ndim
    length = shape_of(data)[axis]
    known = constant_of(indices)
    if known is not None:
        indices = constant_like(indices, np.where(known < 0, known + length, known))
    else:
        negative = op.less(indices, constant_like(indices, 0))
        indices = op.where(negative, op.add(indices, constant_like(indices, length)), indices)
    # Clipping keeps a bad index from reading outside the table.
    return op.take(data, indices, axis, mode="clip")


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "AveragePool": onnx_windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Conv": onnx_windows.conv,
    "ConvTranspose": onnx_windows.conv_transpose,
    "Dropout": _dropout,
    "Gather": _gather,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "Max": functools.partial(_pairwise, op.maximum),
    "MaxPool": onnx_windows.max_pool,
    "Mean": _mean,
    "Min": functools.partial(_pairwise, op.minimum),
    "Pow": _pow,
    "Reshape": _reshape,
    "Shape": _shape,
    "Sum": functools.partial(_pairwise, op.add),
}
