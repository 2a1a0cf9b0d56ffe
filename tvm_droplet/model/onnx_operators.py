"""Converters for the ONNX operators that TVM gets wrong, or imports in a form that fuses badly."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from tvm_droplet.model.legalize import layer_norm


@dataclass(frozen=True)
class Node:
    """An ONNX node whose inputs are converted. An input that is left out reads as None."""

    builder: relax.BlockBuilder
    inputs: list[Any]
    attributes: dict[str, Any]
    opset: int
    #: TVM's own converter of this operator, for other inputs and attributes.
    stock: Callable[[list[Any], dict[str, Any]], relax.Expr]

    def optional(self, position: int) -> relax.Expr | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def output_count(self) -> int:
        return int(self.attributes["tvm_custom"]["num_outputs"])


def _shape_of(value: relax.Expr) -> list[int]:
    return [int(size) for size in value.ty.shape]


def _constant_of(value: relax.Expr | None) -> np.ndarray | None:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def _constant(content: Any, dtype: str) -> relax.Expr:
    # Unless it is told the type, relax.const narrows 64 bits to 32.
    return relax.const(np.asarray(content, dtype), dtype)


def _like(value: relax.Expr, content: Any) -> relax.Expr:
    return _constant(content, str(value.ty.dtype))


def _shape(node: Node) -> relax.Expr:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return _constant(_shape_of(node.inputs[0])[start:end], "int64")


def _pairwise(combine: Callable[[relax.Expr, relax.Expr], relax.Expr], node: Node) -> relax.Expr:
    return functools.reduce(combine, node.inputs)


def _mean(node: Node) -> relax.Expr:
    return op.divide(_pairwise(op.add, node), _like(node.inputs[0], len(node.inputs)))


def _dropout(node: Node) -> relax.Expr:
    data, training = node.inputs[0], node.optional(2)
    if training is not None and _constant_of(training) != np.False_:
        raise ValueError("training mode is not supported")
    if node.output_count == 1:
        return data
    mask = op.ones(_shape_of(data), "bool" if node.opset >= 10 else str(data.ty.dtype))
    return relax.Tuple([data, node.builder.emit(mask)])


def _clip(node: Node) -> relax.Expr:
    result = node.inputs[0]
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = _like(node.inputs[0], node.attributes[name])
        if bound is not None:
            result = limit(result, bound)
    return result


def _pow(node: Node) -> relax.Expr:
    base, exponent = node.inputs
    known = _constant_of(exponent)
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
        raise ValueError("training mode is not supported")
    data, *statistics = node.inputs
    per_channel = [1, -1] + [1] * (data.ty.ndim - 2)
    epsilon = node.attributes.get("epsilon", 1e-5)
    known = [array for array in map(_constant_of, statistics) if array is not None]
    if len(known) == len(statistics):
        scale, bias, mean, variance = (a.astype("float64").reshape(per_channel) for a in known)
        factor = scale / np.sqrt(variance + epsilon)
        return op.add(op.multiply(data, _like(data, factor)), _like(data, bias - mean * factor))
    scale, bias, mean, variance = (op.reshape(value, per_channel) for value in statistics)
    factor = op.divide(scale, op.sqrt(op.add(variance, _like(data, epsilon))))
    return op.add(op.multiply(op.subtract(data, mean), factor), bias)


def _layer_norm(node: Node) -> relax.Expr:
    data, scale, bias = node.inputs[0], node.inputs[1], node.optional(2)
    first_axis = node.attributes.get("axis", -1) % data.ty.ndim
    epsilon = node.attributes.get("epsilon", 1e-5)
    bias = _like(data, 0) if bias is None else bias
    result = node.builder.emit_te(layer_norm, data, scale, bias, first_axis, epsilon)
    if node.output_count == 1:
        return result
    axes = list(range(first_axis, data.ty.ndim))
    variance = op.add(op.variance(data, axes, keepdims=True), _like(data, epsilon))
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
    length = _shape_of(data)[axis]
    known = _constant_of(indices)
    if known is not None:
        indices = _like(indices, np.where(known < 0, known + length, known))
    else:
        negative = op.less(indices, _like(indices, 0))
        indices = op.where(negative, op.add(indices, _like(indices, length)), indices)
    # Clipping keeps a bad index from reading outside the table.
    return op.take(data, indices, axis, mode="clip")


def _window(node: Node) -> tuple[list[int], list[int]]:
    """The extents that a sliding window covers, and its strides."""
    kernel = node.attributes.get("kernel_shape") or _shape_of(node.inputs[1])[2:]
    dilations = node.attributes.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    return spans, list(node.attributes.get("strides", [1] * len(kernel)))


def _with_pads(node: Node, totals: Sequence[int], *, more_at_end: bool) -> relax.Expr:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    attributes = {k: v for k, v in node.attributes.items() if k not in ("auto_pad", "output_shape")}
    return node.stock(
        node.inputs, attributes | {"pads": less + more if more_at_end else more + less}
    )


def _sliding(node: Node) -> relax.Expr:
    """A convolution or pooling, with its automatic padding spelt out."""
    if node.output_count > 1:
        raise ValueError("the output of indices is not supported")
    mode = node.attributes.get("auto_pad", b"NOTSET")
    if mode in (b"NOTSET", b""):
        return node.stock(
            node.inputs, {k: v for k, v in node.attributes.items() if k != "auto_pad"}
        )
    sizes = _shape_of(node.inputs[0])[2:]
    totals = [
        0 if mode == b"VALID" else max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, *_window(node), strict=True)
    ]
    return _with_pads(node, totals, more_at_end=mode == b"SAME_UPPER")


def _conv_transpose(node: Node) -> relax.Expr:
    if "output_shape" not in node.attributes:
        return node.stock(node.inputs, node.attributes)
    sizes = _shape_of(node.inputs[0])[2:]
    extra = node.attributes.get("output_padding", [0] * len(sizes))
    wanted = node.attributes["output_shape"][-len(sizes) :]
    totals = [
        (size - 1) * stride + span + more - goal
        for size, span, stride, more, goal in zip(sizes, *_window(node), extra, wanted, strict=True)
    ]
    # An output larger than the windows reach is filled up at its end.
    node.attributes["output_padding"] = [m - min(t, 0) for m, t in zip(extra, totals, strict=True)]
    more_at_end = node.attributes.get("auto_pad") == b"SAME_UPPER"
    return _with_pads(node, [max(total, 0) for total in totals], more_at_end=more_at_end)


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "AveragePool": _sliding,
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Conv": _sliding,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "Gather": _gather,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "Max": functools.partial(_pairwise, op.maximum),
    "MaxPool": _sliding,
    "Mean": _mean,
    "Min": functools.partial(_pairwise, op.minimum),
    "Pow": _pow,
    "Shape": _shape,
    "Sum": functools.partial(_pairwise, op.add),
}
