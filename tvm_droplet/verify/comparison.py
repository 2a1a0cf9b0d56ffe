"""Whether two outputs differ by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from .inputs import is_float, numpy_dtype

_LOOSEST = 0.5
_CHUNK = 1 << 20


def rounding_tolerance(dtypes: Iterable[str], terms: int) -> float:
    """The relative error that reordering a sum of `terms` values can cause in the coarsest type.

    Rounding errors add up like a random walk. The floor leaves room for functions such as
    ``exp`` that magnify them, and the cap keeps the check able to fail in 8- and 16-bit types.
    """
    epsilon = max(
        (float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) for dtype in dtypes if is_float(dtype)),
        default=0.0,
    )
    return min(max(4 * epsilon * (1 + math.sqrt(terms)), math.sqrt(epsilon) / 4), _LOOSEST)


def mismatch(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """Describe how `actual` is wrong, if it is. Integers must be equal."""
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    wrong = actual != expected
    if is_float(str(expected.dtype)) and wrong.any():
        # Where terms cancel, the error follows their size and not the result's.
        margin = tolerance * _typical_size(expected)
        for start in range(0, expected.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            ours, theirs = actual[part].astype(np.float64), expected[part].astype(np.float64)
            wrong[part] = ~np.isclose(ours, theirs, tolerance, margin, equal_nan=True)
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    return (
        f"{int(wrong.sum())} of {wrong.size} values differ from the unscheduled kernel's "
        f"(the first is {actual[first]}, not {expected[first]})"
    )


def _typical_size(values: np.ndarray) -> float:
    sample = np.abs(values[:: values.size // _CHUNK * 2 + 1].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    # Not the mean: one huge value, such as a mask, would excuse every error.
    return float(np.quantile(sample, 0.7)) if sample.size else 0.0
