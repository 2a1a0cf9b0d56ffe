"""Activations and arithmetic."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx import helper
from tvm import relax, te, tirx
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts, shape_of

_EXACT_QUOTIENT = 2.0**24
_MISH_IS_X = 20  # from here on, even in float64; further on its exponentials would overflow
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875  # ONNX's defaults


@converts("Sum", "Max", "Min")
def _pairwise(node: Node) -> relax.Expr:
    limit = {"Max": op.maximum, "Min": op.minimum}.get(node.operator)
    combine = functools.partial(_limited, node, limit) if limit else op.add
    return functools.reduce(combine, node.inputs)


def _limited(node: Node, limit: Callable, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """A NaN in either comes out. TVM keeps that of the second, and `verify.nan` that of a
    value which is limited by a number."""
    if any(constant_of(value) is not None and value.ty.ndim == 0 for value in (a, b)):
        return node.builder.normalize(limit(a, b))
    if constant_of(b) is not None:
        a, b = b, a
    if "float" not in str(a.ty.dtype) or constant_of(a) is not None:
        return node.builder.normalize(limit(a, b))
    return node.builder.emit(op.where(op.isnan(a), a, limit(a, b)))


@converts("Mean")
def _mean(node: Node) -> relax.Expr:
    return op.divide(_pairwise(node), constant_like(node.inputs[0], len(node.inputs)))


@converts("Clip")
def _clip(node: Node) -> relax.Expr:
    result = node.inputs[0]
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = constant_like(node.inputs[0], node.attributes[name])
        if bound is not None and constant_of(bound) is None and "float" in str(bound.ty.dtype):
            none = constant_like(bound, -np.inf if name == "min" else np.inf)
            bound = node.emit(op.where(op.isnan(bound), none, bound))  # a NaN limits nothing
        if bound is None and "float" in (dtype := str(node.inputs[0].ty.dtype)):
            # By the specification, an infinity becomes the largest finite value.
            bound = constant_like(node.inputs[0], float(getattr(ml_dtypes.finfo(dtype), name)))
        if bound is not None:
            result = _limited(node, limit, result, bound)
    return result


# TVM's forms of the next two would transpose an image to channels first and back.


@converts("LeakyRelu")
def _leaky_relu(node: Node) -> relax.Expr:
    x = node.inputs[0]
    zero, slope = constant_like(x, 0), constant_like(x, node.attributes.get("alpha", 0.01))
    return op.add(op.maximum(x, zero), op.multiply(op.minimum(x, zero), slope))


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> relax.Expr:
    x, is_swish = node.inputs[0], node.operator == "HardSwish"
    slope = constant_like(x, node.attributes.get("alpha", 1 / 6 if is_swish else 0.2))
    line = op.add(op.multiply(x, slope), constant_like(x, node.attributes.get("beta", 0.5)))
    gate = op.minimum(op.maximum(line, constant_like(x, 0)), constant_like(x, 1))
    return op.multiply(x, gate) if is_swish else gate


# The next three are made of Relax's own operators, which follow an image's layout. It has no
# log1p or expm1, and log(1 + x) and exp(x) - 1 lose every digit of a small result.


@converts("Softplus")
def _softplus(node: Node) -> relax.Expr:
    """By log(1 + e) = 2 atanh(e / (2 + e))."""
    x = node.inputs[0]
    two, e = constant_like(x, 2), node.emit(op.exp(op.negative(op.abs(x))))
    excess = op.multiply(op.atanh(op.divide(e, op.add(e, two))), two)
    return op.add(op.maximum(x, constant_like(x, 0)), excess)


@converts("Mish")
def _mish(node: Node) -> relax.Expr:
    """By tanh(log(1 + e)) = n / (n + 2), with n = e (e + 2)."""
    x = node.inputs[0]
    two, e = constant_like(x, 2), node.emit(op.exp(op.minimum(x, constant_like(x, _MISH_IS_X))))
    n = node.emit(op.multiply(e, op.add(e, two)))
    return op.multiply(x, op.divide(n, op.add(n, two)))


@converts("Elu", "Selu")
def _exponential_unit(node: Node) -> relax.Expr:
    """By exp(x) - 1 = 2 t / (1 - t), with t = tanh(x / 2)."""
    x, is_scaled = node.inputs[0], node.operator == "Selu"
    alpha, zero = node.attributes.get("alpha", _SELU_ALPHA if is_scaled else 1), constant_like(x, 0)
    t = node.emit(op.tanh(op.multiply(op.minimum(x, zero), constant_like(x, 0.5))))
    below = op.divide(
        op.multiply(t, constant_like(x, 2 * alpha)), op.subtract(constant_like(x, 1), t)
    )
    result = op.add(op.maximum(x, zero), below)
    if not is_scaled:
        return result
    return op.multiply(result, constant_like(x, node.attributes.get("gamma", _SELU_GAMMA)))


@converts("IsInf")
def _is_inf(node: Node) -> relax.Expr:
    x = node.inputs[0]
    # Nothing equals NaN, so it stands for a sign that is not to be detected.
    high = np.inf if node.attributes.get("detect_positive", 1) else np.nan
    low = -np.inf if node.attributes.get("detect_negative", 1) else np.nan
    return op.logical_or(op.equal(x, constant_like(x, high)), op.equal(x, constant_like(x, low)))


@converts("Mod")
def _mod(node: Node) -> relax.Expr:
    """TVM's ``a - trunc(a / b) * b`` loses large quotients, infinities and the sign of zero."""
    a, b = node.inputs
    if "float" not in str(a.ty.dtype):
        return (op.mod if node.attributes.get("fmod") else op.floor_mod)(a, b)
    rest = _from_c_library(node, "fmod", a, b, quickly=_remainder)
    if not node.attributes.get("fmod"):  # the sign is the divisor's
        is_opposite = op.less(op.multiply(op.sign(rest), b), constant_like(b, 0))
        rest = op.where(is_opposite, op.add(rest, b), rest)
    return rest


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> relax.Expr:
    """TVM multiplies by the comparison, which makes NaN of a masked value."""
    x = node.inputs[0]
    is_above = op.greater(x, constant_like(x, node.attributes.get("alpha", 1.0)))
    return op.where(is_above, x, constant_like(x, 0))


@converts("Sign")
def _sign(node: Node) -> relax.Expr:
    x = node.inputs[0]
    return op.where(op.isnan(x), x, op.sign(x)) if "float" in str(x.ty.dtype) else op.sign(x)


@converts("Pow")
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


@converts("Sinh", "Cosh")
def _hyperbolic(node: Node) -> relax.Expr:
    """TVM's difference of exponentials cancels near zero, and overflows too soon."""
    return _from_c_library(node, node.operator.lower(), node.inputs[0])


def _remainder(library: tirx.Expr, a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """Of float32. In float64 it is exact while the quotient has few enough digits."""
    x, y = a.astype("float64"), b.astype("float64")
    rest = tirx.copysign((x - tirx.trunc(x / y) * y).astype("float32"), a)
    is_exact = tirx.all(tirx.abs(x) < tirx.abs(y) * _EXACT_QUOTIENT, tirx.abs(b) < np.inf)
    return tirx.if_then_else(is_exact, rest, library)


def _from_c_library(
    node: Node, name: str, *arguments: relax.Expr, quickly: Callable[..., tirx.Expr] | None = None
) -> relax.Expr:
    """`quickly` may spare float32 the call. It gets that, and the arguments."""
    dtype = str(arguments[0].ty.dtype)
    working, function = ("float64", name) if dtype == "float64" else ("float32", f"{name}f")

    def call(*tensors: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            values = [x(*i) for x in tensors]
            result = tirx.call_pure_extern(working, function, *values)
            return quickly(result, *values) if quickly and working == "float32" else result

        return te.compute(tensors[0].shape, element, name=name)

    shape = np.broadcast_shapes(*map(shape_of, arguments))
    wide = [node.emit(op.broadcast_to(op.astype(x, working), shape)) for x in arguments]
    return node.emit(op.astype(node.builder.emit_te(call, *wide, primfunc_name_hint=name), dtype))


@converts("QuickGelu")
def _quick_gelu(node: Node) -> relax.Expr:
    x = node.inputs[0]
    return op.multiply(
        x, op.sigmoid(op.multiply(x, constant_like(x, node.attributes.get("alpha", 1.702))))
    )


@converts("FastGelu", "BiasGelu")
def _biased_gelu(node: Node) -> relax.Expr:
    x, bias = node.padded_inputs(2)
    gelu = op.nn.gelu_tanh if node.operator == "FastGelu" else op.nn.gelu
    return gelu(x if bias is None else op.add(x, bias))


@converts("BitShift")
def _bit_shift(node: Node) -> relax.Expr:
    """By the type's width or more, or by less than nothing, all bits are shifted out."""
    x, amount = node.inputs
    width, zero = 8 * np.dtype(str(x.ty.dtype)).itemsize, constant_like(x, 0)
    is_valid = op.logical_and(
        op.greater_equal(amount, zero), op.less(amount, constant_like(x, width))
    )
    amount = op.where(is_valid, amount, constant_like(x, width - 1))
    if node.attributes["direction"] == b"LEFT":
        return op.where(is_valid, op.left_shift(x, amount), zero)
    shifted = op.right_shift(x, amount)
    return op.where(is_valid, shifted, zero) if str(x.ty.dtype).startswith("u") else shifted


@converts("BitCast")
def _bit_cast(node: Node) -> relax.Expr:
    x, dtype = node.inputs[0], helper.tensor_dtype_to_np_dtype(node.attributes["to"]).name
    if "bool" in (dtype, str(x.ty.dtype)):
        return op.astype(x, dtype)

    def bit_cast(values: te.Tensor) -> te.Tensor:
        return te.compute(
            values.shape, lambda *i: tirx.reinterpret(dtype, values(*i)), name="bit_cast"
        )

    return node.builder.emit_te(bit_cast, x)


@converts("CumProd")
def _cumulative_product(node: Node) -> relax.Expr:
    x, axis = node.inputs[0], int(np.ravel(node.setting(1))[0]) % node.inputs[0].ty.ndim
    in_order = (lambda y: op.flip(y, axis)) if node.attributes.get("reverse") else lambda y: y
    return in_order(op.cumprod(in_order(x), axis, exclusive=bool(node.attributes.get("exclusive"))))


@converts("FusedMatMul")
def _fused_matmul(node: Node) -> relax.Expr:
    node.require_defaults(transBatchA=0, transBatchB=0)

    def operand(x: relax.Expr, flag: str) -> relax.Expr:
        if not node.attributes.get(flag) or (rank := x.ty.ndim) < 2:
            return x
        return op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])

    a, b = node.inputs
    product = op.matmul(operand(a, "transA"), operand(b, "transB"))
    return op.multiply(product, constant_like(a, node.attributes.get("alpha", 1)))
