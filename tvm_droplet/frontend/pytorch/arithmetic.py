"""Translations to ONNX in place of the exporter's, where those give other values than PyTorch.

Its own divide integers in float32, and take the floor of a quotient that is already rounded.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op

aten = torch.ops.aten

#: A value of the ONNX graph, or a Python number. The exporter has given the values one type.
Operand = Any

_EXPONENT_BITS = 6  # a larger power of any integer but 0, 1 and -1 does not fit 64 bits


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> ir.Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    a, b, dtype = _as_values(a, b)
    if rounding_mode is None or dtype.is_integer():  # ONNX truncates a quotient of integers
        return op.Div(a, b)
    quotient = op.Div(a, b)
    is_negative = op.Less(quotient, _constant(0, dtype))
    return op.Where(is_negative, op.Ceil(quotient), op.Floor(quotient))


def _floor_divide(a: Operand, b: Operand) -> ir.Value:
    a, b, dtype = _as_values(a, b)
    if dtype.is_integer() and not dtype.is_signed():
        return op.Div(a, b)
    rest = op.Mod(a, b, fmod=1)
    too_high = op.Cast(_have_opposite_signs(rest, b, dtype), to=dtype)
    if dtype.is_integer():
        return op.Sub(op.Div(a, b), too_high)
    # 1.0 // 0.1 is 9, although the quotient rounds to 10.
    nearly_whole = op.Sub(op.Div(op.Sub(a, rest), b), too_high)
    whole = op.Floor(nearly_whole)
    is_nearer_above = op.Greater(op.Sub(nearly_whole, whole), _constant(0.5, dtype))
    nearest = op.Add(whole, op.Cast(is_nearer_above, to=dtype))
    return op.Where(op.Equal(b, _constant(0, dtype)), op.Div(a, b), nearest)


def _remainder(a: Operand, b: Operand) -> ir.Value:
    a, b, dtype = _as_values(a, b)
    if dtype.is_integer():
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(_have_opposite_signs(rest, b, dtype), op.Add(rest, b), rest)


def _floor_divide_sizes(a: Operand, b: Operand) -> ir.Value:
    """As in ``-(-n // 8)``. These operators keep the result a formula of the sizes."""
    a, b, dtype = _as_values(a, b)
    return op.Div(op.Sub(a, op.Mod(a, b)), b) if dtype.is_integer() else _floor_divide(a, b)


def _power(base: Operand, exponent: Operand) -> ir.Value:
    """ONNX's goes through float64, whose integers end at 2 ** 53."""
    known = exponent if isinstance(exponent, int) else None
    base, exponent, dtype = _as_values(base, exponent)
    if not dtype.is_integer():
        return op.Pow(base, exponent)
    zero, one, two = (_constant(n, dtype) for n in (0, 1, 2))
    result, square = op.Add(op.Mul(base, zero), one), base
    if known is not None and 0 <= known < 2**_EXPONENT_BITS:
        for bit in range(known.bit_length()):
            result = op.Mul(result, square) if known >> bit & 1 else result
            square = op.Mul(square, square)
        return result
    low_bits = op.Mod(exponent, _constant(2**_EXPONENT_BITS, dtype))
    for bit in range(_EXPONENT_BITS):
        is_set = op.Equal(op.Mod(op.Div(low_bits, _constant(2**bit, dtype)), two), one)
        result = op.Mul(result, op.Where(is_set, square, one))
        square = op.Mul(square, square)
    is_nonzero = op.Or(op.Equal(low_bits, exponent), op.Equal(op.Abs(base), one))
    return op.Where(is_nonzero, result, zero)


def _add_product(a: Operand, b: Operand, c: Operand, value: Operand = 1) -> ir.Value:
    b, factor, _ = _as_values(b, value)
    return op.Add(a, op.Mul(b if value == 1 else op.Mul(factor, b), c))


def _hardtanh(x: Operand, min_val: Operand = -1, max_val: Operand = 1) -> ir.Value:
    return op.Clip(x, _constant(min_val, x.dtype), _constant(max_val, x.dtype))


def _clamp(x: Operand, min: Operand = None, max: Operand = None) -> ir.Value:
    """Without a bound, ONNX's Clip would make an infinity finite."""
    if x.dtype.is_floating_point():
        min, max = -math.inf if min is None else min, math.inf if max is None else max
    low, high = (None if bound is None else _as_values(x, bound)[1] for bound in (min, max))
    return op.Clip(x, low, high)


def _scalar_tensor(number: Operand, dtype: int = -1, **_placement: object) -> ir.Value:
    """The exporter's own takes a Python float through float32, even into a float64."""
    wanted = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    return op.Cast(number, to=wanted) if isinstance(number, ir.Value) else _constant(number, wanted)


def _have_opposite_signs(a: ir.Value, b: ir.Value, dtype: ir.DataType) -> ir.Value:
    zero = _constant(0, dtype)
    return op.Or(
        op.And(op.Less(a, zero), op.Greater(b, zero)), op.And(op.Greater(a, zero), op.Less(b, zero))
    )


def _as_values(a: Operand, b: Operand) -> tuple[ir.Value, ir.Value, ir.DataType]:
    """Of one type. As in PyTorch, a float makes a float32 of an integer."""
    dtypes = [x.dtype for x in (a, b) if isinstance(x, ir.Value)]
    dtype = next((x for x in dtypes if x.is_floating_point()), dtypes[0])
    if not dtype.is_floating_point() and (isinstance(a, float) or isinstance(b, float)):
        dtype = ir.DataType.FLOAT
    elif dtype == ir.DataType.BOOL:
        dtype = ir.DataType.INT64

    def converted(x: Operand) -> ir.Value:
        if not isinstance(x, ir.Value):
            return _constant(x, dtype)
        return x if x.dtype == dtype else op.Cast(x, to=dtype)

    return converted(a), converted(b), dtype


def _constant(number: float, dtype: ir.DataType) -> ir.Value:
    return op.Constant(value=ir.tensor(number, dtype=dtype))


TRANSLATIONS: dict[object, Callable[..., ir.Value]] = {
    **dict.fromkeys([aten.div.Tensor_mode, aten.div.Scalar_mode], _divide),
    **dict.fromkeys([aten.floor_divide.default, aten.floor_divide.Scalar], _floor_divide),
    **dict.fromkeys([aten.remainder.Tensor, aten.remainder.Scalar], _remainder),
    aten.remainder.Scalar_Tensor: _remainder,
    **dict.fromkeys([aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar], _power),
    aten.addcmul.default: _add_product,
    aten.hardtanh.default: _hardtanh,
    aten.clamp.default: _clamp,
    aten.clamp_min.default: lambda x, min: _clamp(x, min=min),
    aten.clamp_max.default: lambda x, max: _clamp(x, max=max),
    aten.scalar_tensor.default: _scalar_tensor,
}
#: Only where it is needed, since fewer shapes can be shown to agree with its longer formula.
FOR_NEGATIVE_SIZES = {operator.floordiv: _floor_divide_sizes}
