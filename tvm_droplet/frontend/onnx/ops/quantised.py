"""The quantised operators. Products are summed exactly, and the others go through floats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent
from .node import Node, along, constant, constant_like, constant_of, converts, shape_of, sliced

#: For each of these, the operator on floats and the number of its operands.
_THROUGH_FLOATS = {
    "QLinearAdd": ("Add", 2),
    "QLinearAveragePool": ("AveragePool", 1),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1),
    "QLinearLeakyRelu": ("LeakyRelu", 1),
    "QLinearMul": ("Mul", 2),
    "QLinearSigmoid": ("Sigmoid", 1),
}


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> relax.Expr:
    x, *parameters = node.padded_inputs(3)
    scale, zero = (_spread(node, x, value) for value in parameters)
    dtype = _named_type(node) or str(parameters[0].ty.dtype)
    values = _dequantised(x, scale, zero)
    return values if dtype == "float32" else op.astype(values, dtype)


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> relax.Expr:
    x, *parameters = node.padded_inputs(3)
    scale, zero = (_spread(node, x, value) for value in parameters)
    return _quantised(x, scale, constant(0, _named_type(node) or "uint8") if zero is None else zero)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> relax.Expr:
    """TVM's divides by a scale of zero when all values are zero."""
    return relax.Tuple(dynamically_quantised(node, node.data))


def dynamically_quantised(node: Node, x: relax.Expr) -> list[relax.Expr]:
    """The bytes, their scale and their zero point."""
    nought = constant(0, "float32")
    rows = (op.min(x, -1), op.max(x, -1)) if x.ty.ndim > 1 else (x, x)  # the cores share these
    low, high = op.minimum(op.min(rows[0]), nought), op.maximum(op.max(rows[1]), nought)
    step = op.divide(op.subtract(high, low), constant(255, "float32"))
    scale = node.emit(op.where(op.equal(high, low), constant(1, "float32"), step))
    zero = node.emit(_quantised(op.negative(low), scale, constant(0, "uint8")))
    return [node.emit(_quantised(x, scale, zero)), scale, zero]


@converts("ConvInteger")
def _conv_integer(node: Node) -> relax.Expr:
    return _convolved(node, *node.padded_inputs(4))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> relax.Expr:
    a, b, a_zero, b_zero = node.padded_inputs(4)
    if a_zero is not None and a_zero.ty.ndim == 1 and a.ty.ndim > 1:  # one for each row
        a_zero = _reshaped(node, a_zero, [-1, 1])
    return _multiplied(node, a, a_zero, b, b_zero)


@converts("QLinearConv")
def _linear_conv(node: Node) -> relax.Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = node.padded_inputs(9)
    node.require_defaults(channels_last=0)
    sums, per_filter = _convolved(node, x, w, x_zero, w_zero), along(1, x.ty.ndim)
    sums = sums if bias is None else op.add(sums, _reshaped(node, bias, per_filter))
    return _requantised(sums, x_scale, _reshaped(node, w_scale, per_filter), scale, zero)


@converts("QLinearMatMul")
def _linear_matmul(node: Node) -> relax.Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    sums = _multiplied(node, a, a_zero, b, b_zero)
    return _requantised(sums, a_scale, b_scale, scale, zero)


@converts("QGemm")
def _linear_gemm(node: Node) -> relax.Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = node.padded_inputs(9)
    a, b = (
        node.apply("Transpose", x) if node.attributes.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    sums = _multiplied(node, a, a_zero, b, b_zero)
    sums = sums if bias is None else op.add(sums, bias)
    a_scale = op.multiply(a_scale, constant_like(a_scale, node.attributes.get("alpha", 1)))
    if scale is None:
        return _dequantised(sums, op.multiply(a_scale, b_scale), None)
    return _requantised(sums, a_scale, b_scale, scale, zero)


@converts("MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> relax.Expr:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = node.padded_inputs(7)
    sums = _multiplied(node, a, a_zero, b, b_zero)
    result = _dequantised(sums, op.multiply(a_scale, b_scale), None)
    return result if bias is None else op.add(result, bias)


@converts(*_THROUGH_FLOATS)
def _through_floats(node: Node) -> relax.Expr:
    node.require_defaults(channels_last=0)
    name, operands = _THROUGH_FLOATS[node.operator]
    *triples, scale, zero = node.padded_inputs(3 * operands + 2)
    settings = {k: v for k, v in _settings(node).items() if k != "channels_last"}
    result = node.apply(name, *_all_dequantised(node, triples), **settings)
    return _quantised(result, scale, constant_like(triples[0], 0) if zero is None else zero)


@converts("QLinearSoftmax")
def _linear_softmax(node: Node) -> relax.Expr:
    x, *parameters, scale, zero = node.inputs
    shape, axis = shape_of(x), node.attributes.get("axis", -1) % x.ty.ndim
    rows = _dequantised(x, *parameters)
    rows = node.reshape(rows, [*shape[:axis], -1]) if node.attributes["opset"] < 13 else rows
    return _quantised(node.reshape(op.nn.softmax(rows, axis), shape), scale, zero)


@converts("QLinearConcat")
def _linear_concat(node: Node) -> relax.Expr:
    scale, zero, *triples = node.inputs
    return _quantised(
        op.concat(_all_dequantised(node, triples), node.attributes["axis"]), scale, zero
    )


@converts("QLinearWhere")
def _linear_where(node: Node) -> relax.Expr:
    condition, *triples, scale, zero = node.inputs
    return _quantised(op.where(condition, *_all_dequantised(node, triples)), scale, zero)


def _multiplied(
    node: Node, a: relax.Expr, a_zero: relax.Expr | None, b: relax.Expr, b_zero: relax.Expr | None
) -> relax.Expr:
    """A vector becomes a matrix, as the integer kernels want it."""
    spare = []
    if a.ty.ndim == 1:
        a = _reshaped(node, a, [1, -1])
        spare.append(-2)
    if b.ty.ndim == 1:
        b = _reshaped(node, b, [-1, 1])
        spare.append(-1)
    sums = op.matmul(centred(a, a_zero), centred(b, b_zero))
    return node.emit(op.squeeze(sums, spare)) if spare else sums


def _convolved(
    node: Node, x: relax.Expr, w: relax.Expr, x_zero: relax.Expr | None, w_zero: relax.Expr | None
) -> relax.Expr:
    """The zero point comes off first, so that the padding stands for zero."""
    settings = _settings(node)
    if is_line := x.ty.ndim == 3:  # as an image of one row, it gets the integer kernels
        x, w = (_reshaped(node, t, [*shape_of(t)[:2], 1, shape_of(t)[2]]) for t in (x, w))
        for key in {"kernel_shape", "strides", "dilations"} & set(settings):
            settings[key] = [1, *settings[key]]
        if "pads" in settings:
            settings["pads"] = [n for pad in settings["pads"] for n in (0, pad)]
    w_zero = w_zero if w_zero is None else _reshaped(node, w_zero, along(0, w.ty.ndim))
    x, w = (node.builder.normalize(centred(*pair)) for pair in ((x, x_zero), (w, w_zero)))
    sums = node.apply("Conv", x, w, **settings)
    return node.emit(op.squeeze(sums, [2])) if is_line else sums


def _reshaped(node: Node, x: relax.Expr, shape: Sequence[Extent]) -> relax.Expr:
    return node.apply("Reshape", x, constant(shape, "int64"))


def _settings(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name != "tvm_custom"}


def _named_type(node: Node) -> str | None:
    number = node.attributes.get("output_dtype")
    return helper.tensor_dtype_to_np_dtype(number).name if number else None


def _spread(node: Node, x: relax.Expr, value: relax.Expr | None) -> relax.Expr | None:
    """A scale or zero point for all, each slice or each block, made to broadcast against `x`."""
    if value is None or not x.ty.ndim:
        return value
    # Not as a bare number, which would be compiled in, so that no two layers shared a kernel.
    if not (block := node.attributes.get("block_size")) or not value.ty.ndim:
        shape = (
            [1]
            if shape_of(value) in ([], [1])
            else along(node.attributes.get("axis", 1), x.ty.ndim)
        )
        return _reshaped(node, value, shape)
    axis = node.attributes.get("axis", 1) % x.ty.ndim
    return node.emit(sliced(op.repeat(value, block, axis), axis, 0, shape_of(x)[axis]))


def centred(x: relax.Expr, zero: relax.Expr | None) -> relax.Expr:
    """Constants are folded, for the compiler to recognise them."""
    known = np.int32(0) if zero is None else constant_of(zero)
    if known is not None and (values := constant_of(x)) is not None:
        return constant(values.astype("int32") - known.astype("int32"), "int32")
    x = op.astype(x, "int32")
    if known is None:
        return op.subtract(x, op.astype(zero, "int32"))
    return op.subtract(x, constant(known, "int32")) if known.any() else x


def _dequantised(x: relax.Expr, scale: relax.Expr, zero: relax.Expr | None) -> relax.Expr:
    return op.multiply(_real(centred(x, zero)), _real(scale))


def _all_dequantised(node: Node, triples: list[relax.Expr]) -> list[relax.Expr]:
    return [node.emit(_dequantised(*triples[i : i + 3])) for i in range(0, len(triples), 3)]


def _quantised(x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Expr:
    return _saturated(op.divide(_real(x), _real(scale)), zero)


def _requantised(
    sums: relax.Expr, a_scale: relax.Expr, b_scale: relax.Expr, scale: relax.Expr, zero: relax.Expr
) -> relax.Expr:
    scales = a_scale, b_scale, scale
    if all(array is not None for array in map(constant_of, scales)):
        a, b, c = (np.asarray(constant_of(x), "float32") for x in scales)
        return _saturated(op.multiply(_real(sums), constant(a * b / c, "float32")), zero)
    factor = op.divide(op.multiply(_real(a_scale), _real(b_scale)), _real(scale))
    return _saturated(op.multiply(_real(sums), factor), zero)


def _saturated(steps: relax.Expr, zero: relax.Expr) -> relax.Expr:
    if "int" not in (dtype := str(zero.ty.dtype)):
        raise ValueError(f"quantising to {dtype} is not supported")
    shifted, limits = op.round(steps), np.iinfo(dtype)
    if (known := constant_of(zero)) is None or known.any():
        shifted = op.add(shifted, _real(zero))
    # TVM cannot change the layout of a clip.
    low, high = (constant(limit, "float32") for limit in (limits.min, limits.max))
    return op.astype(op.minimum(op.maximum(shifted, low), high), dtype)


def _real(x: relax.Expr) -> relax.Expr:
    if (known := constant_of(x)) is not None:
        return constant(known, "float32")
    return (
        x
        if isinstance(x.ty, relax.TensorType) and str(x.ty.dtype) == "float32"
        else op.astype(x, "float32")
    )
