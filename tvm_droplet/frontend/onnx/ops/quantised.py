"""The quantised operators. Products are summed exactly, and the others go through floats."""

from typing import Any

import numpy as np
from onnx import helper
from tvm import relax
from tvm.relax import op

from .node import Node, along, constant, constant_like, converts, shape_of, sliced

_THROUGH_FLOATS = ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> relax.Expr:
    x, *parameters = node.padded_inputs(3)
    scale, zero = (_spread(node, x, value) for value in parameters)
    dtype = _named_type(node) or str(parameters[0].ty.dtype)
    return op.astype(_dequantised(x, scale, zero), dtype)


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> relax.Expr:
    x, *parameters = node.padded_inputs(3)
    scale, zero = (_spread(node, x, value) for value in parameters)
    return _quantised(x, scale, constant(0, _named_type(node) or "uint8") if zero is None else zero)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> relax.Expr:
    """TVM's divides by a scale of zero when all values are zero."""
    x, nought = node.inputs[0], constant(0, "float32")
    low, high = op.minimum(op.min(x), nought), op.maximum(op.max(x), nought)
    step = op.divide(op.subtract(high, low), constant(255, "float32"))
    scale = node.emit(op.where(op.equal(high, low), constant(1, "float32"), step))
    zero = node.emit(_quantised(op.negative(low), scale, constant(0, "uint8")))
    return relax.Tuple([_quantised(x, scale, zero), scale, zero])


@converts("ConvInteger")
def _conv_integer(node: Node) -> relax.Expr:
    return _convolved(node, *node.padded_inputs(4))


@converts("QLinearConv")
def _linear_conv(node: Node) -> relax.Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = node.padded_inputs(9)
    node.require_defaults(channels_last=0)
    sums, per_filter = _convolved(node, x, w, x_zero, w_zero), along(1, x.ty.ndim)
    sums = sums if bias is None else op.add(sums, node.reshape(bias, per_filter))
    return _requantised(sums, x_scale, node.reshape(w_scale, per_filter), scale, zero)


@converts("QLinearMatMul")
def _linear_matmul(node: Node) -> relax.Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    sums = op.matmul(_centred(a, a_zero), _centred(b, b_zero))
    return _requantised(sums, a_scale, b_scale, scale, zero)


@converts("QGemm")
def _linear_gemm(node: Node) -> relax.Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = node.padded_inputs(9)
    a, b = (
        node.apply("Transpose", x) if node.attributes.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    sums = op.matmul(_centred(a, a_zero), _centred(b, b_zero))
    sums = sums if bias is None else op.add(sums, bias)
    a_scale = op.multiply(a_scale, constant_like(a_scale, node.attributes.get("alpha", 1)))
    if scale is None:
        return _dequantised(sums, op.multiply(a_scale, b_scale), None)
    return _requantised(sums, a_scale, b_scale, scale, zero)


@converts("MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> relax.Expr:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = node.padded_inputs(7)
    sums = op.matmul(_centred(a, a_zero), _centred(b, b_zero))
    result = _dequantised(sums, op.multiply(a_scale, b_scale), None)
    return result if bias is None else op.add(result, bias)


@converts(*(f"QLinear{name}" for name in _THROUGH_FLOATS))
def _through_floats(node: Node) -> relax.Expr:
    node.require_defaults(channels_last=0)
    name = node.operator.removeprefix("QLinear")
    *triples, scale, zero = node.padded_inputs(8 if name in ("Add", "Mul") else 5)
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


def _convolved(node: Node, x: Any, w: Any, x_zero: Any, w_zero: Any) -> relax.Expr:
    """The zero point comes off first, so that the padding stands for zero."""
    w_zero = w_zero if w_zero is None else node.reshape(w_zero, along(0, w.ty.ndim))
    x, w = node.emit(_centred(x, x_zero)), node.emit(_centred(w, w_zero))
    return node.apply("Conv", x, w, **_settings(node))


def _settings(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name != "tvm_custom"}


def _named_type(node: Node) -> str | None:
    number = node.attributes.get("output_dtype")
    return helper.tensor_dtype_to_np_dtype(number).name if number else None


def _spread(node: Node, x: relax.Expr, value: Any) -> Any:
    """A scale or zero point for all, each slice or each block, made to broadcast against `x`."""
    if value is None or value.ty.ndim == 0:
        return value
    if not (block := node.attributes.get("block_size")):
        shape = [] if shape_of(value) == [1] else along(node.attributes.get("axis", 1), x.ty.ndim)
        return node.emit(node.reshape(value, shape))
    axis = node.attributes.get("axis", 1) % x.ty.ndim
    return node.emit(sliced(op.repeat(value, block, axis), axis, 0, shape_of(x)[axis]))


def _centred(x: relax.Expr, zero: Any) -> relax.Expr:
    x = op.astype(x, "int32")
    return x if zero is None else op.subtract(x, op.astype(zero, "int32"))


def _dequantised(x: relax.Expr, scale: relax.Expr, zero: Any) -> relax.Expr:
    return op.multiply(_real(_centred(x, zero)), _real(scale))


def _all_dequantised(node: Node, triples: list[Any]) -> list[relax.Expr]:
    return [node.emit(_dequantised(*triples[i : i + 3])) for i in range(0, len(triples), 3)]


def _quantised(x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Expr:
    return _saturated(op.divide(_real(x), _real(scale)), zero)


def _requantised(sums: Any, a_scale: Any, b_scale: Any, scale: Any, zero: Any) -> relax.Expr:
    factor = op.divide(op.multiply(_real(a_scale), _real(b_scale)), _real(scale))
    return _saturated(op.multiply(_real(sums), factor), zero)


def _saturated(steps: relax.Expr, zero: relax.Expr) -> relax.Expr:
    if "int" not in (dtype := str(zero.ty.dtype)):
        raise ValueError(f"quantising to {dtype} is not supported")
    shifted, limits = op.add(op.round(steps), _real(zero)), np.iinfo(dtype)
    return op.astype(op.clip(shifted, float(limits.min), float(limits.max)), dtype)


def _real(x: relax.Expr) -> relax.Expr:
    return op.astype(x, "float32")
