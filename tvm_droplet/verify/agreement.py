"""Whether two outputs differ by more than rounding. Every check of the package ends here."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..runtime.tensors import format_shape
from .inputs import is_float, numpy_dtype

_MODEL_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2}
_LOOSEST = 0.5
_CHUNK = 1 << 20


class Tolerance(NamedTuple):
    """A float may be off by ``relative * (|its reference| + the output's scale)``."""

    relative: float = 0.0
    least_scale: float = 0.0  # outputs that cancel to almost nothing are all rounding error
    is_coarse: bool = False  # the scale is the largest magnitude, and bytes count as rounded


QUANTISED = Tolerance(5e-2, 1e-3, is_coarse=True)


def model_tolerance(dtypes: Iterable[str]) -> Tolerance:
    """For another implementation, whose algorithms may differ. The coarsest type decides."""
    dtypes = set(dtypes)
    relative = max((_MODEL_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    return QUANTISED if "bfloat16" in dtypes else Tolerance(relative, 1e-3)


def schedule_tolerance(dtypes: Iterable[str], terms: int) -> Tolerance:
    """For the same arithmetic, with sums of `terms` values in another order.

    Rounding errors add up like a random walk. The floor leaves room for functions such as
    ``exp`` that magnify them, and the cap keeps the check able to fail in 8- and 16-bit types.
    """
    epsilon = max(
        (float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) for dtype in dtypes if is_float(dtype)),
        default=0.0,
    )
    relative = max(4 * epsilon * (1 + math.sqrt(terms)), math.sqrt(epsilon) / 4)
    return Tolerance(min(relative, _LOOSEST))


def mismatch(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> str | None:
    """Describe how `actual` is wrong, if it is. Shapes, types and integers must be equal."""
    if actual.shape != expected.shape:
        return f"has the shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, not {expected.dtype}"
    actual, expected, dtype = actual.reshape(-1), expected.reshape(-1), expected.dtype.name
    wrong = actual != expected
    if wrong.any() and (is_float(dtype) or (tolerance.is_coarse and dtype in ("int8", "uint8"))):
        # Where terms cancel, the error follows their size and not the result's.
        margin = tolerance.relative * max(_scale(expected, tolerance), tolerance.least_scale)
        for start in range(0, expected.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            ours, theirs = actual[part].astype(np.float64), expected[part].astype(np.float64)
            wrong[part] = ~np.isclose(ours, theirs, tolerance.relative, margin, equal_nan=True)
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    return (
        f"differs in {wrong.sum()} of {wrong.size} values, "
        f"such as {actual[first]} for {expected[first]}"
    )


def _scale(values: np.ndarray, tolerance: Tolerance) -> float:
    sample = np.abs(values[:: values.size // _CHUNK * 2 + 1].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    # Not the mean: one huge value, such as a mask, would excuse every error.
    return float(np.quantile(sample, 1.0 if tolerance.is_coarse else 0.7)) if sample.size else 0.0
