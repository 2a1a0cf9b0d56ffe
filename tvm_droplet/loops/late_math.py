"""``sin``, ``cos`` and ``pow``, and in float64 ``exp`` and ``log``, as arithmetic on whole vectors.

They are within 4 ulp. Most serve only the *ordinary* arguments, and leave any other lane to the C
library. That takes a branch on the whole vector, so they go in once TVM has made its vectors.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import Expr

from .lanes import like
from .vector_math import let

_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025")
_ROUNDER = 1.5 * 2**52  # adding it leaves a whole number in the lowest bits
_MANTISSA, _BIAS = 52, 1023
_LARGEST_ANGLE = 2.0**20  # its quarter turns times a part of `_parts` are exact
_LARGEST_EXPONENT = 8  # of a power in float64, which multiplies the logarithm's error
_SMALLEST_NORMAL = float(np.finfo("float64").tiny)
_FEW_FACTORS = 2, 3, 4


def with_late_math(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def expand(call: tvm.ir.Call) -> Expr:
        dtype, _, lanes = str(call.ty).partition("x")
        form = _FORMS.get((getattr(call.op, "name", ""), dtype))
        return form(*call.args) if form and lanes.isdigit() else call

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, expand)))


def _exp(x: Expr) -> Expr:
    def of(x: Expr) -> Expr:
        # Underflow takes some CPUs a hundred cycles. With the limit first, a NaN passes.
        vanishes, zero = x < like(x, -746), like(x, 0)
        limited = tirx.Select(vanishes, zero, tirx.Min(like(x, 710), x))
        return tirx.Select(vanishes, zero, let(limited, lambda y: _exp_in_range(y, None, 13)))

    return let(x, of)


def _exp_in_range(x: Expr, rest: Expr | None, degree: int) -> Expr:
    """Of x plus a small `rest`: 2^n e^r, with the power in two factors, as 2^n may be too large."""

    def scaled(rounded: Expr) -> Expr:
        power = _bits(rounded) - _bits(like(x, _ROUNDER))
        r = _less_multiple(x, _unrounded(rounded), _parts(_LN2, 2))
        terms = [1 / math.factorial(n) for n in range(degree + 1)]
        near_one = let(r if rest is None else r + rest, lambda r: _polynomial(terms, r))
        half = power >> like(power, 1)
        return near_one * _power_of_two(half) * _power_of_two(power - half)

    return let(x * like(x, 1 / math.log(2)) + like(x, _ROUNDER), scaled)


def _log(x: Expr) -> Expr:
    def quick(x: Expr) -> Expr:
        return _log_parts(x, 10, lambda whole, f, small: whole + (f + small))

    return let(x, lambda x: _or_library(_is_positive(x), quick(x), tirx.log(x)))


def _log_parts(x: Expr, terms: int, use: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    """Three that add up to it, of which the first two are exact.

    With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) is 2 atanh(s).
    """
    (high, low), root = _parts(_LN2, 2), _bits(like(x, math.sqrt(0.5)))

    def split(shifted: Expr) -> Expr:
        rounder = like(x, _ROUNDER)
        n = _from_bits((shifted >> like(shifted, _MANTISSA)) + _bits(rounder)) - rounder
        f = _from_bits((shifted & like(shifted, (1 << _MANTISSA) - 1)) + root) - like(x, 1)
        return let(n, lambda n: let(f, lambda f: summed(n, f)))

    def summed(n: Expr, f: Expr) -> Expr:
        def beyond_f(s: Expr) -> Expr:
            series = let(
                s * s, lambda z: z * _polynomial([2 / (2 * k + 3) for k in range(terms)], z)
            )
            return let(like(x, 0.5) * f * f, lambda half: s * (half + series) - half)

        small = let(f / (like(x, 2) + f), beyond_f) + n * like(x, low)
        return let(n * like(x, high), lambda whole: let(small, lambda own: use(whole, f, own)))

    return let(_bits(x) - root, split)


def _pow(x: Expr, y: Expr) -> Expr:
    constant = getattr(y.value, "value", None) if isinstance(y, tirx.Broadcast) else None
    if constant in _FEW_FACTORS:
        return let(x, lambda x: functools.reduce(tirx.Mul, [x] * int(constant or 0)))
    form = _double_pow if _is_double(x) else _single_pow
    return let(x, lambda x: let(y, lambda y: form(x, y)))


def _single_pow(x: Expr, y: Expr) -> Expr:
    """In float64, whose spare digits hide all that the logarithm loses."""

    def quick(wide: Expr) -> Expr:
        power = _log_parts(wide, 6, lambda whole, f, small: whole + (f + small)) * _widened(y)
        limited = tirx.Max(tirx.Min(power, like(wide, 200)), like(wide, -200))
        return let(limited, lambda own: _exp_in_range(own, None, 9)).astype(str(x.ty))

    is_finite = (tirx.abs(value) < like(x, math.inf) for value in (x, y))
    is_ordinary = functools.reduce(tirx.And, is_finite, x > like(x, 0))
    return _or_library(is_ordinary, let(_widened(x), quick), tirx.power(x, y))


def _double_pow(x: Expr, y: Expr) -> Expr:
    """The exponent of e is kept in two parts. Whole powers are the library's, for it is exact."""

    def of_parts(whole: Expr, f: Expr, small: Expr) -> Expr:
        def of_sum(most: Expr) -> Expr:
            lost = (whole - most) + f + small
            return let(
                _upper_half(most + small), lambda high: of_halves(high, (most - high) + lost)
            )

        return let(whole + f, of_sum)

    def of_halves(high: Expr, low: Expr) -> Expr:
        def of_power(power: Expr) -> Expr:
            is_ordinary = [
                _is_positive(x),
                tirx.abs(y) <= like(y, _LARGEST_EXPONENT),
                tirx.floor(y) < y,
                tirx.abs(power) < like(y, 700),
            ]
            quick = _exp_in_range(power, (y - _upper_half(y)) * high + y * low, 13)
            return _or_library(functools.reduce(tirx.And, is_ordinary), quick, tirx.power(x, y))

        return let(_upper_half(y) * high, of_power)  # two halves multiply exactly

    return _log_parts(x, 11, of_parts)


def _turning(library: Callable[[Expr], Expr], quarters: int, x: Expr) -> Expr:
    """The sine of |x| plus so many quarter turns. The turns are taken off in float64."""
    count = 9 if _is_double(x) else 5
    sines, cosines = (
        [(-1) ** k / math.factorial(2 * k + odd) for k in range(1, count + 1 - odd)]
        for odd in (1, 0)
    )

    def reduced(x: Expr, size: Expr, rounded: Expr) -> Expr:
        parts = _parts(_PI / 2, 3 if _is_double(x) else 2)
        r = _less_multiple(size, _unrounded(rounded), parts).astype(str(x.ty))
        turns = _bits(rounded).astype(str(_bits(x).ty))
        return let(r, lambda r: let(turns + like(turns, quarters), lambda n: within(x, r, n)))

    def within(x: Expr, r: Expr, n: Expr) -> Expr:
        def either(z: Expr) -> Expr:
            sine, cosine = (
                z * _polynomial(sines, z) * r + r,
                z * _polynomial(cosines, z) + like(z, 1),
            )
            return tirx.Select((n & like(n, 1)) > like(n, 0), cosine, sine)

        width = 64 if _is_double(x) else 32
        sign = (n >> like(n, 1)) << like(n, width - 1)
        if not quarters:  # the sine is odd
            sign = sign ^ (_bits(x) ^ _bits(tirx.abs(x)))
        return _from_bits(_bits(let(r * r, either)) ^ sign)

    def of(x: Expr) -> Expr:
        def quick(size: Expr) -> Expr:
            rounded = size * like(size, 2 / math.pi) + like(size, _ROUNDER)
            return let(rounded, lambda rounded: reduced(x, size, rounded))

        is_ordinary = tirx.abs(x) < like(x, _LARGEST_ANGLE)
        return _or_library(is_ordinary, let(_widened(tirx.abs(x)), quick), library(x))

    return let(x, of)


_FORMS: dict[tuple[str, str], Callable[..., Expr]] = {
    ("tirx.exp", "float64"): _exp,
    ("tirx.log", "float64"): _log,
    ("tirx.sigmoid", "float64"): lambda x: like(x, 1) / (like(x, 1) + _exp(like(x, 0) - x)),
}
for _dtype in "float32", "float64":
    _FORMS["tirx.pow", _dtype] = _pow
    _FORMS["tirx.sin", _dtype] = functools.partial(_turning, tirx.sin, 0)
    _FORMS["tirx.cos", _dtype] = functools.partial(_turning, tirx.cos, 1)


def _or_library(is_ordinary: Expr, quick: Expr, library: Expr) -> Expr:
    """A lane's result does not depend on what the other lanes hold."""

    def chosen(value: Expr) -> Expr:  # TVM fails on a name for a vector of truth values
        are_all = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", is_ordinary)
        return tirx.if_then_else(are_all, value, tirx.Select(is_ordinary, value, library))

    return let(quick, chosen)


@functools.cache
def _parts(number: Fraction, count: int) -> tuple[float, ...]:
    """That add up to it. All but the last have 32 bits, so that their multiples are exact."""
    parts = []
    for _ in range(count - 1):
        scale = Fraction(2) ** (32 - math.frexp(number)[1])
        parts.append(math.floor(number * scale) / scale)
        number -= parts[-1]
    return tuple(map(float, [*parts, number]))


def _less_multiple(x: Expr, n: Expr, parts: Sequence[float]) -> Expr:
    return let(n, lambda n: functools.reduce(lambda rest, p: n * like(x, -p) + rest, parts, x))


def _polynomial(terms: Sequence[float], x: Expr) -> Expr:
    values = (like(x, term) for term in reversed(terms))
    return functools.reduce(lambda total, term: total * x + term, values)


def _is_positive(x: Expr) -> Expr:
    """And a normal number."""
    return tirx.And(x >= like(x, _SMALLEST_NORMAL), x < like(x, math.inf))


def _unrounded(rounded: Expr) -> Expr:
    return rounded - like(rounded, _ROUNDER)


def _upper_half(x: Expr) -> Expr:
    bits = _bits(x)
    return _from_bits(bits & like(bits, -1 << 27))


def _power_of_two(n: Expr) -> Expr:
    return _from_bits((n + like(n, _BIAS)) << like(n, _MANTISSA))


def _is_double(x: Expr) -> bool:
    return str(x.ty).startswith("float64")


def _widened(x: Expr) -> Expr:
    return x.astype(str(x.ty).replace("float32", "float64"))


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret(str(x.ty).replace("float", "int"), x)


def _from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret(str(bits.ty).replace("int", "float"), bits)
