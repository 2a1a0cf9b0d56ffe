"""Round floats to small integers in the call, with a scale for each run of them.

A value is ``(its integer - the run's zero) * the run's step``. Only bytes may have a zero. The
steps of 16-bit integers follow from Euclidean norms, so by Cauchy and Schwarz no sum of products of
two such runs can pass 2^31.

Magnitudes are compared by their bits, in which a NaN is above all and so cannot get lost.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ..shapes.sizes import Extent, upper_bound
from .code import Code, Tensor
from .lanes import Combine, across_lanes, like
from .vector_math import MAGNITUDE, ROUNDER, bits_of

#: Of a run of 16-bit integers. The root of 2^31 is 46,341, and rounding may add to a norm.
MOST_NORM, MOST_WORD = 46_000, 32_767
LONGEST_RUN = 1 << 18  # of those, so that rounding cannot add too much
#: Short rows that are rounded together, since each scale is at the end of a long chain of steps.
ROWS_TOGETHER = 4
_BYTE_SPAN, _BYTE_SLACK = 254.9, 0.01  # with which neither end of a run can round past a byte
_MIDDLE_BYTE = 128
_SMALLEST = 2.0**-100  # a run that is smaller still gets this one's step, whose inverse is finite
_MODERATE = 2.0**40  # up to this size and down to its inverse, squares can be summed
_SIGN = 0x80000000

#: From the number of a run, and a place in it, to the indices of that value in a tensor.
Place = Callable[[tirx.Expr, tirx.Expr], Sequence[tirx.Expr]]


class Scale(NamedTuple):
    step: tirx.Expr
    zero: tirx.Expr | None = None


class Rounded(NamedTuple):
    """Scratch for rows of integers, and for the scales of all their runs in turn."""

    integers: Tensor
    steps: Tensor
    zeros: Tensor | None

    @staticmethod
    def around(code: Code, integers: Tensor, runs: Extent) -> "Rounded":
        zeros = code.scratch([runs]) if integers.dtype.itemsize == 1 else None
        return Rounded(integers, code.scratch([runs]), zeros)

    def scale(self, run: tirx.Expr) -> Scale:
        return Scale(self.steps[run], None if self.zeros is None else self.zeros[run])


class WordGauge:
    """What decides the step of 16-bit integers: in each lane, the peak and the sum of squares."""

    combines: Sequence[Combine] = tirx.Max, tirx.Add
    dtypes = "uint32", "float32"

    def readings(self, values: tirx.Expr) -> list[tirx.Expr]:
        bits = _as("uint32", values)
        return [bits & like(bits, MAGNITUDE), values * values]

    def scale(self, code: Code, readings: Sequence[tirx.Expr], length: int) -> Scale:
        bits, squares = readings
        peak = code.let(_at_least(_as("float32", bits), _SMALLEST))
        is_moderate = tirx.And(
            bits > like(bits, bits_of(1 / _MODERATE)), bits < like(bits, bits_of(_MODERATE))
        )
        by_norm = tirx.Select(
            is_moderate,
            tirx.sqrt(squares) * like(peak, 1 / MOST_NORM),
            peak * like(peak, math.sqrt(length) / MOST_NORM),
        )
        by_peak = peak * like(peak, 1 / (MOST_WORD - 1))
        return Scale(
            code.let(_as("float32", tirx.Max(*(_as("uint32", x) for x in (by_norm, by_peak)))))
        )


class ByteGauge:
    """The two ends of a run. With a sign its bits show the highest, and without one the lowest."""

    combines: Sequence[Combine] = tirx.Max, tirx.Max
    dtypes = "int32", "uint32"

    def __init__(self, dtype: str) -> None:
        self._least = -_MIDDLE_BYTE if dtype == "int8" else 0

    def readings(self, values: tirx.Expr) -> list[tirx.Expr]:
        return [_as(dtype, values) for dtype in self.dtypes]

    def scale(self, code: Code, readings: Sequence[tirx.Expr], length: int) -> Scale:
        highest, lowest = readings
        sign = like(lowest, _SIGN)
        above = _as("float32", highest)
        below = code.let(_as("float32", tirx.Max(lowest, sign) - sign))
        share = like(above, 1 / _BYTE_SPAN)
        step = code.let(_at_least(above * share + below * share, _SMALLEST))
        is_finite = _as("uint32", step) < like(lowest, bits_of(math.inf))
        zero = tirx.Select(
            is_finite, below / step + like(step, _BYTE_SLACK), like(step, _MIDDLE_BYTE)
        )
        whole = _as("int32", zero + like(zero, ROUNDER))
        whole -= like(whole, bits_of(ROUNDER) - self._least)
        return Scale(step, code.let(whole.astype(str(step.ty))))


class SymmetricByteGauge:
    """For signed bytes without a zero: the peak of a run."""

    combines: Sequence[Combine] = (tirx.Max,)
    dtypes = ("uint32",)

    def readings(self, values: tirx.Expr) -> list[tirx.Expr]:
        bits = _as("uint32", values)
        return [bits & like(bits, MAGNITUDE)]

    def scale(self, code: Code, readings: Sequence[tirx.Expr], length: int) -> Scale:
        peak = _at_least(_as("float32", readings[0]), _SMALLEST)
        return Scale(code.let(peak * like(peak, 1 / (_MIDDLE_BYTE - 1))))


Gauge = WordGauge | ByteGauge | SymmetricByteGauge


def round_runs(
    code: Code,
    floats: Callable[[tirx.Expr, tirx.Expr], tirx.Expr],
    runs: int,
    vectors: Extent,
    into: Rounded,
    first: tirx.Expr,
    place: Place,
    *,
    keeps_signs: bool = True,
) -> None:
    """So many `runs` of so many `vectors`, whose scales go from the `first` on.

    `floats` loads a vector from where `place` stores one. Unless it `keeps_signs`, an infinity
    comes out as NaN.
    """
    dtype = str(into.integers.dtype)
    gauge: Gauge = WordGauge() if dtype == "int16" else SymmetricByteGauge()
    gauge = gauge if into.zeros is None else ByteGauge(dtype)
    kept = [code.scratch((runs, code.lanes), own) for own in gauge.dtypes]
    with code.loop(runs) as run:
        readings = gauged(code, gauge, vectors, lambda i: floats(run, i * code.lanes))
        for tensor, reading in zip(kept, readings, strict=True):
            code.store(tensor, (run, code.vector(0)), reading)
    inverses, width = code.scratch([runs]), math.gcd(runs, code.lanes)

    def lanes(start: tirx.Expr) -> list[tirx.Expr]:
        return [code.vector(start, width) if width > 1 else start]

    with code.loop(runs // width) as batch:  # a run in each lane
        start = batch * width
        totals = [
            across_lanes(code, combine, [tensor[start + n, code.vector(0)] for n in range(width)])
            for combine, tensor in zip(gauge.combines, kept, strict=True)
        ]
        step, zero = gauge.scale(code, totals, upper_bound(vectors) * code.lanes)
        code.store(into.steps, lanes(first + start), step)
        code.store(inverses, lanes(start), like(step, 1) / step)
        if into.zeros is not None:
            code.store(into.zeros, lanes(first + start), zero)
    with code.loop(runs) as run:
        step, zero = into.scale(first + run)
        zeros = None if zero is None else code.let(code.spread(zero))

        def write(values: Callable[[tirx.Expr], tirx.Expr], inverse: tirx.Expr) -> None:
            with code.loop(vectors) as i:
                *row, term = place(run, i * code.lanes)
                words = rounded(values(floats(run, i * code.lanes)), inverse, zeros)
                integers = words.astype(f"{dtype}x{code.lanes}")
                code.store(into.integers, [*row, code.vector(term)], integers)

        write(lambda values: values, inverse := code.let(code.spread(inverses[run])))
        if keeps_signs:
            with code.when(_is_infinite(step)):
                write(_signs_of_infinities, like(inverse, 1))


def gauged(
    code: Code, gauge: Gauge, count: Extent, vector: Callable[[tirx.Expr], tirx.Expr]
) -> list[tirx.Expr]:
    """Its readings over so many vectors, in each lane apart."""
    lanes = code.vector(0)
    totals = [code.scratch((code.lanes,), dtype) for dtype in gauge.dtypes]
    for total in totals:
        code.store(total, [lanes], like(total[lanes], 0))
    with code.loop(count) as i:
        readings = gauge.readings(code.let(vector(i)))
        for total, combine, reading in zip(totals, gauge.combines, readings, strict=True):
            code.store(total, [lanes], combine(reading, total[lanes]))
    return [code.let(total[lanes]) for total in totals]


def rounded(values: tirx.Expr, inverse: tirx.Expr, zero: tirx.Expr | None = None) -> tirx.Expr:
    """Words of 32 bits, whose lower halves are the integers. One multiply-add does all of it."""
    rounder = like(values, ROUNDER)
    offset = rounder if zero is None else _as("float32", _as("int32", zero + rounder))
    return _as("int32", values * inverse + offset)


def _is_infinite(step: tirx.Expr) -> tirx.Expr:
    bits = _as("uint32", step)
    return tirx.EQ(bits, like(bits, bits_of(math.inf)))


def _signs_of_infinities(values: tirx.Expr) -> tirx.Expr:
    """And zero for the others. Times an infinite step, the sums then have the right sign."""
    bits = _as("uint32", values)
    one = (bits & like(bits, _SIGN)) | like(bits, bits_of(1.0))
    is_one = _is_infinite(bits & like(bits, MAGNITUDE))
    return _as("float32", tirx.Select(is_one, one, like(bits, 0)))


def _at_least(magnitude: tirx.Expr, least: float) -> tirx.Expr:
    bits = _as("uint32", magnitude)
    return _as("float32", tirx.Max(bits, like(bits, bits_of(least))))


def _as(dtype: str, value: tirx.Expr) -> tirx.Expr:
    """The same bits."""
    lanes = value.ty.dtype.lanes
    return tirx.reinterpret(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)
