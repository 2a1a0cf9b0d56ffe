"""Whether two outputs differ by more than rounding. Every check of the package ends here."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..runtime.tensors import format_shape
from .inputs import is_float, numpy_dtype

_MODEL_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2}
_LOOSEST = 0.5
_CHUNK = 1 << 20
# Values are masks or outliers if they are this large, and this many times the next smaller one.
_LEAST_MASK, _MASK_GAP = 1e3, 30
# How many times the reference's own error is still rounding: at the worst, and on average.
_WORST_ERRORS, _MEAN_ERRORS = 4.0, 2.5


class Tolerance(NamedTuple):
    """A float may be off by ``relative * (|its reference| + the output's scale)``."""

    relative: float = 0.0
    least_scale: float = 0.0  # outputs that cancel to almost nothing are all rounding error
    is_coarse: bool = False  # the scale is the largest magnitude, and bytes count as rounded
    steps: int = 0  # that a quantised value may be off by
    #: Most values may be tiny, as in a cache beside its new entries. The others set the scale.
    is_mixed: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.is_coarse or self.steps > 0


QUANTISED = Tolerance(5e-2, 1e-3, is_coarse=True)
TO_A_STEP = Tolerance(1e-3, 1e-3, steps=1)


def model_tolerance(dtypes: Iterable[str]) -> Tolerance:
    """For another implementation, whose algorithms may differ. The coarsest type decides."""
    dtypes = set(dtypes)
    relative = max((_MODEL_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    return QUANTISED if "bfloat16" in dtypes else Tolerance(relative, 1e-3)


def epsilon_of(dtypes: Iterable[str]) -> float:
    """Of the coarsest floating-point type among these."""
    floats = map(numpy_dtype, filter(is_float, dtypes))
    return max((float(ml_dtypes.finfo(dtype).eps) for dtype in floats), default=0.0)


def schedule_tolerance(dtypes: Iterable[str], terms: int) -> Tolerance:
    """For the same arithmetic, with sums of `terms` values in another order.

    Rounding errors add up like a random walk. The floor leaves room for functions such as
    ``exp`` that magnify them.
    """
    epsilon = epsilon_of(dtypes)
    relative = max(4 * epsilon * (1 + math.sqrt(terms)), math.sqrt(epsilon) / 4)
    return Tolerance(min(relative, _LOOSEST))


def mismatch(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> str | None:
    """Describe how `actual` is wrong, if it is. Shapes, types and integers must be equal."""
    return other_type(actual, expected) or _describe(
        _differing(actual, expected, tolerance), actual, expected
    )


def excess_error(
    actual: np.ndarray, expected: np.ndarray, exact: np.ndarray, tolerance: Tolerance
) -> str | None:
    """Describe how `actual` is further from `exact` than `expected`'s rounding explains.

    `exact` is the same computation in higher precision. The `tolerance` comes on top.
    """
    if fault := other_type(actual, expected):
        return fault
    scale, are_floats = _scale(exact, tolerance), is_float(expected.dtype.name)
    worst, mean = _relative_errors(expected, exact, scale) if are_floats else (0.0, 0.0)
    loose = tolerance._replace(relative=tolerance.relative + _WORST_ERRORS * worst)
    wrong = _differing(actual, exact, loose) & _differing(actual, expected, tolerance)
    if wrong.any() or not are_floats:
        return _describe(wrong, actual, expected)
    # One unlucky value of the reference must not excuse an error in all of them.
    if (error := _relative_errors(actual, exact, scale)[1]) > (
        tolerance.relative + _MEAN_ERRORS * mean
    ):
        return f"is off by {error:.2g} of its size on average, and rounding explains {mean:.2g}"
    return None


def disturbed_parts(
    expected: np.ndarray, undisturbed: np.ndarray, tolerance: Tolerance
) -> list[tuple[np.ndarray, Tolerance]]:
    """The values that one odd input leaves as they were, and the others, each with its tolerance.

    The first must be as exact as ever. The errors of the others follow their own size.
    """
    # An activation gives zero for many values, so a zero that stays shows no independence.
    stays = np.asarray((expected == undisturbed) & (expected != 0))
    moved = expected[~stays].astype(np.float64)
    size = _root_mean_square(moved[np.isfinite(moved)])
    usual = _scale(undisturbed, tolerance)
    return [
        (stays, tolerance._replace(least_scale=usual)),
        (~stays, tolerance._replace(least_scale=max(usual, size))),
    ]


def departure(values: np.ndarray, start: np.ndarray, tolerance: Tolerance) -> tuple[float, float]:
    """The largest relative difference and their root mean square. None counts as more than 1."""
    scale, largest, squares = _scale(start, tolerance), 0.0, 0.0
    for new, old in _chunks(values, start):
        with np.errstate(all="ignore"):
            errors = np.fmin(np.abs(new - old) / (np.abs(old) + scale), 1.0)
        errors[(new == old) | (np.isnan(new) & np.isnan(old))] = 0.0
        largest, squares = max(largest, errors.max(initial=0.0)), squares + errors @ errors
    return largest, math.sqrt(squares / max(values.size, 1))


def other_type(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
    return f"is {actual.dtype}, not {expected.dtype}" if actual.dtype != expected.dtype else None


def _describe(wrong: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> str | None:
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    return (
        f"differs in {wrong.sum()} of {wrong.size} values, "
        f"such as {actual.flat[first]} for {expected.flat[first]}"
    )


def _differing(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    dtype, unequal = expected.dtype.name, actual.reshape(-1) != expected.reshape(-1)
    if tolerance.steps and dtype in ("int8", "uint8", "int16", "uint16"):
        return np.abs(actual.astype("int32") - expected).reshape(-1) > tolerance.steps
    is_rounded = is_float(dtype) or (tolerance.is_coarse and dtype in ("int8", "uint8"))
    if not (is_rounded and unequal.any()):
        return unequal
    # Where terms cancel, the error follows their size and not the result's.
    margin = tolerance.relative * _scale(expected, tolerance)
    pairs = _chunks(actual, expected)
    with np.errstate(over="ignore"):
        close = [np.isclose(a, b, tolerance.relative, margin, equal_nan=True) for a, b in pairs]
    return ~np.concatenate(close)


def _relative_errors(values: np.ndarray, exact: np.ndarray, scale: float) -> tuple[float, float]:
    """The largest and the root mean square, where both are finite."""
    worst, squares = 0.0, 0.0
    for ours, theirs in _chunks(values, exact):
        with np.errstate(all="ignore"):
            errors = np.abs(ours - theirs) / (np.abs(theirs) + scale)
        errors = errors[np.isfinite(errors)]
        worst, squares = max(worst, errors.max(initial=0.0)), squares + errors @ errors
    return worst, math.sqrt(squares / max(values.size, 1))


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(values @ values / values.size) if values.size else 0.0


def _chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size or 1, _CHUNK):
        yield [array[start : start + _CHUNK].astype(np.float64) for array in flat]


def _scale(values: np.ndarray, tolerance: Tolerance) -> float:
    """The size of an ordinary value. Masks may be most of them, so no quantile would do alone."""
    sample = np.abs(values.reshape(-1)[:: values.size // _CHUNK * 2 + 1].astype(np.float64))
    sample = np.sort(sample[np.isfinite(sample) & (sample > 0)])
    (gaps,) = np.nonzero((sample[1:] / _MASK_GAP > sample[:-1]) & (sample[1:] >= _LEAST_MASK))
    ordinary = sample[: gaps[0] + 1] if gaps.size else sample
    scale = np.quantile(ordinary, 1.0 if tolerance.is_coarse else 0.7) if ordinary.size else 0.0
    if tolerance.is_mixed:
        scale = max(scale, _root_mean_square(ordinary))
    return max(float(scale), tolerance.least_scale)
