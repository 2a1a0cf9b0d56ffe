"""``exp``, ``log``, ``tanh`` and their kin in float32 as plain arithmetic, which vectorises.

LLVM turns each of them into one call of the C library for every lane. These are within 4 ulp of
the true value for every input, and agree with it at zeros, infinities and NaN.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import Expr

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the lowest bits
_MANTISSA, _BIAS = 23, 127
_INFINITY, MAGNITUDE = 0x7F800000, 0x7FFFFFFF
_ERF_IS_ONE = 4  # from here on, in float32
# TVM's formulas for these cancel near zero, so in float64 they go to the C library.
_INEXACT_IN_TVM = ("tirx.tanh", "tirx.atanh")


def with_vector_math(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def expand(call: tvm.ir.Call) -> Expr:
        name = getattr(call.op, "name", "")
        if name in _INEXACT_IN_TVM and str(call.ty) == "float64":
            return tirx.call_pure_extern("float64", name.removeprefix("tirx."), call.args[0])
        if name == "tirx.rsqrt":  # TVM makes the same of it, but only for one lane at a time
            return tirx.const(1, str(call.ty).partition("x")[0]) / tirx.sqrt(call.args[0])
        if name == "tirx.isnan" and str(call.args[0].ty) == "float32":  # TVM's is no vector
            return (_bits(call.args[0]) & MAGNITUDE) > _INFINITY
        form = _FORMS.get(name)
        return let(call.args[0], form) if form and str(call.ty) == "float32" else call

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, expand)))


def _exp(x: Expr) -> Expr:
    # Underflow takes some CPUs a hundred cycles, and a masked softmax is full of it.
    vanishes = x < _float(-104)
    limited = tirx.Select(vanishes, _float(0), _at_most(89, x))
    return tirx.Select(vanishes, _float(0), let(limited, _exp_in_range))


def _exp_in_range(x: Expr) -> Expr:
    """2^n e^r, with the power in two factors, since 2^n alone may not be a normal number."""

    def scaled(rounded: Expr) -> Expr:
        n, power = rounded - _float(ROUNDER), _bits(rounded) - bits_of(ROUNDER)
        rest = let(n * _float(-_LN2_LOW) + (n * _float(-_LN2_HIGH) + x), near_one)
        return rest * _power_of_two(power >> 1) * _power_of_two(power - (power >> 1))

    def near_one(r: Expr) -> Expr:
        return (_polynomial(_exp_terms(), r) * r + _float(1)) * r + _float(1)

    return let(x * _float(1 / math.log(2)) + _float(ROUNDER), scaled)


def _log(x: Expr) -> Expr:
    """n ln 2 + log(1 + f), with 1 + f between the roots of a half and of two."""
    is_tiny = _bits(x) < (1 << _MANTISSA)
    normal = _bits(tirx.Select(is_tiny, x * _float(2**_MANTISSA), x)) - bits_of(math.sqrt(0.5))

    def from_parts(shifted: Expr) -> Expr:
        n = ((shifted >> _MANTISSA) - tirx.Select(is_tiny, _int(_MANTISSA), _int(0))).astype(
            "float32"
        )
        fraction = _from_bits((shifted & ((1 << _MANTISSA) - 1)) + bits_of(math.sqrt(0.5)))

        def total(f: Expr) -> Expr:
            small = (_polynomial(_log_terms(), f) * f + _float(-0.5)) * (f * f)
            return n * _float(_LN2_HIGH) + (n * _float(_LN2_LOW) + small + f)

        return let(fraction - _float(1), total)

    # By their bits, since TVM lets LLVM assume that no comparison meets a NaN.
    undefined = tirx.Select((_bits(x) & MAGNITUDE) > 0, _int(MAGNITUDE), _int(bits_of(-math.inf)))
    special = tirx.Select(_bits(x) >= _INFINITY, x, _from_bits(undefined))
    is_ordinary = tirx.all(_bits(x) > 0, _bits(x) < _INFINITY)
    return tirx.Select(is_ordinary, let(normal, from_parts), special)


def _atanh(x: Expr) -> Expr:
    """Half of log((1 + x) / (1 - x)), but near zero that would round away x."""

    def far(size: Expr) -> Expr:
        return _float(0.5) * let((_float(1) + size) / (_float(1) - size), _log)

    return _odd(x, 0.5, _odd_terms(math.atanh, 0.5), 2, far)


def _tanh(x: Expr) -> Expr:
    def far(size: Expr) -> Expr:
        return _float(1) - _float(2) / (let(_float(2) * size, _exp_in_range) + _float(1))

    return _odd(x, 0.625, _odd_terms(math.tanh, 0.625), 10, far)


def _erf(x: Expr) -> Expr:
    """1 - e^y, where y is the logarithm of erfc: a polynomial that starts from 0."""

    def of_size(size: Expr) -> Expr:
        return let(_polynomial(_log_erfc_terms(), size) * size - size, _one_minus_exp)

    size = _at_most(_ERF_IS_ONE, _size_of(x))
    return _with_sign_of(x, let(size, of_size))


def _one_minus_exp(y: Expr) -> Expr:
    """For y from -87 to 0. As (1 - 2^n) - 2^n (e^r - 1), it keeps a small result where n is 0."""

    def scaled(rounded: Expr) -> Expr:
        rest = let((rounded - _float(ROUNDER)) * _float(-math.log(2)) + y, beyond_one)
        power = _from_bits((_bits(rounded) << _MANTISSA) + (_BIAS << _MANTISSA))
        return let(power, lambda p: let(_float(1) - p, lambda whole: whole - p * rest))

    def beyond_one(r: Expr) -> Expr:
        return _polynomial(_exp_terms(), r) * (r * r) + r

    return let(y * _float(1 / math.log(2)) + _float(ROUNDER), scaled)


def _atan(x: Expr) -> Expr:
    """Beyond 1 it is a quarter turn less that of the inverse."""

    def of_size(size: Expr) -> Expr:
        is_large = size > _float(1)
        near = let(tirx.Select(is_large, _float(1) / size, size), _series(math.atan, 1, 9))
        return let(near, lambda angle: tirx.Select(is_large, _from_quarter_turn(angle), angle))

    return _with_sign_of(x, let(_size_of(x), of_size))


def _asin(x: Expr) -> Expr:
    def of_size(size: Expr) -> Expr:
        def turned(angle: Expr) -> Expr:
            return tirx.Select(size > _float(0.5), _from_quarter_turn(angle + angle), angle)

        return let(_small_arcsine(size), turned)

    return _with_sign_of(x, let(_size_of(x), of_size))


def _acos(x: Expr) -> Expr:
    def of_size(size: Expr) -> Expr:
        def turned(angle: Expr) -> Expr:
            half = tirx.Select(x < _float(0), _from_quarter_turn(angle), angle)
            return tirx.Select(
                size > _float(0.5), half + half, _from_quarter_turn(_with_sign_of(x, angle))
            )

        return let(_small_arcsine(size), turned)

    return let(_size_of(x), of_size)


def _small_arcsine(size: Expr) -> Expr:
    """Of the size up to a half. Beyond, it is half of that one's arccosine."""
    far = tirx.sqrt(_float(0.5) - _float(0.5) * size)
    return let(tirx.Select(size > _float(0.5), far, size), _series(math.asin, 0.5, 5))


def _from_quarter_turn(angle: Expr) -> Expr:
    high = float(np.float32(math.pi / 2))
    return let(_float(math.pi / 2 - high) - angle, lambda rest: rest + _float(high))


def _series(function: Callable[[float], float], end: float, degree: int) -> Callable[[Expr], Expr]:
    """An odd function, from 0 to `end`."""
    terms = _odd_terms(function, end, degree)
    return lambda x: let(x * x, lambda square: _polynomial(terms, square)) * x + x


def _size_of(x: Expr) -> Expr:
    return _from_bits(_bits(x) & MAGNITUDE)


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return _from_bits(_bits(size) | (_bits(x) & ~MAGNITUDE))


def _sigmoid(x: Expr) -> Expr:
    return _float(1) / (_float(1) + let(_at_most(89, -x), decay))


def decay(x: Expr) -> Expr:
    """A cheaper ``exp`` for sums, right to 4e-6: 0 from -88 down, and infinite from 88.4 to 89."""

    def scaled(x: Expr, rounded: Expr) -> Expr:
        rest = let((rounded - _float(ROUNDER)) * _float(-math.log(2)) + x, _exp_near_zero)
        return rest * _from_bits((_bits(rounded) << _MANTISSA) + (_BIAS << _MANTISSA))

    def of_limited(x: Expr) -> Expr:
        return let(x * _float(1 / math.log(2)) + _float(ROUNDER), lambda n: scaled(x, n))

    return let(tirx.Max(_float(-88), x), of_limited)


def _exp_near_zero(r: Expr) -> Expr:
    return _polynomial(_quick_exp_terms(), r) * r + _float(1)


def _odd(
    x: Expr, border: float, terms: tuple[float, ...], flat: float, far: Callable[[Expr], Expr]
) -> Expr:
    """A series up to `border`, and beyond it `far`, which stays the same from `flat` on."""

    def of_size(size: Expr) -> Expr:
        near = let(size * size, lambda square: _polynomial(terms, square)) * size + size
        return tirx.Select(size < _float(border), near, far(size))

    size = _at_most(flat, _size_of(x))
    return _with_sign_of(x, let(size, of_size))


_FORMS = {
    f"tirx.{form.__name__[1:]}": form
    for form in (_exp, _log, _tanh, _atanh, _erf, _sigmoid, _atan, _asin, _acos)
}
# Both take ties to even, but TVM vectorises only this one, and fails on a name inside the other.
_FORMS["tirx.nearbyint"] = tirx.round


@functools.cache
def _exp_terms() -> tuple[float, ...]:
    return _fitted(lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 4, lambda r: r**2)


@functools.cache
def _quick_exp_terms() -> tuple[float, ...]:
    return _fitted(lambda r: math.expm1(r) / r, -0.35, 0.35, 4, abs)


@functools.cache
def _log_terms() -> tuple[float, ...]:
    return _fitted(lambda f: (math.log1p(f) - f + f**2 / 2) / f**3, -0.3, 0.42, 7, lambda f: f**2)


@functools.cache
def _log_erfc_terms() -> tuple[float, ...]:
    """Of log(erfc(x)) / x + 1, weighted by what an error does to erf's relative one."""

    def weight(x: float) -> float:
        return x * math.erfc(x) / math.erf(x)

    return _fitted(lambda x: math.log(math.erfc(x)) / x + 1, 0, _ERF_IS_ONE, 7, weight)


@functools.cache
def _odd_terms(
    function: Callable[[float], float], end: float, degree: int = 5
) -> tuple[float, ...]:
    """Of f(x) / x - 1, as a polynomial in x squared that is exact at 0."""
    return (
        0,
        *_fitted(lambda s: (function(s**0.5) / s**0.5 - 1) / s, 0, end**2, degree, lambda s: s),
    )


def _fitted(
    function: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
    weight: Callable[[float], float],
) -> tuple[float, ...]:
    """Least squares on Chebyshev's nodes, which is close to the least largest error."""
    nodes = (low + high + (high - low) * np.polynomial.chebyshev.chebpts1(64)) / 2
    values, weights = ([f(x) for x in nodes] for f in (function, weight))
    return tuple(np.polynomial.Polynomial.fit(nodes, values, degree, w=weights).convert().coef)


def _polynomial(terms: tuple[float, ...], x: Expr) -> Expr:
    return functools.reduce(lambda total, term: total * x + term, map(_float, reversed(terms)))


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """A name keeps the code small, and keeps TVM from cancelling ``(x + c) - c``."""
    name = tvm.ir.Var("value", str(value.ty))
    return tirx.Let(name, value, body(name))


def _at_most(limit: float, x: Expr) -> Expr:
    return tirx.Min(_float(limit), x)  # with the limit first, a NaN passes


def _power_of_two(n: Expr) -> Expr:
    return _from_bits((n + _BIAS) << _MANTISSA)


def _float(value: float) -> Expr:
    return tirx.const(float(value), "float32")


def _int(value: int) -> Expr:
    return tirx.const(value, "int32")


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret("int32", x)


def _from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)


def bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))
