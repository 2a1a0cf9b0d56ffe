"""Whether computed outputs agree with reference outputs."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..runtime.tensors import format_shape, is_float

QUANTISED_TOLERANCE = 5e-2
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
# Outputs that cancel to almost nothing consist of rounding errors only.
_NOISE_FLOOR = 1e-3


def tolerance_for(dtypes: Iterable[str]) -> float:
    """The relative error to allow a computation whose coarsest type is among ``dtypes``."""
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def disagreement(
    names: Sequence[str],
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
) -> str | None:
    """Describe the first output that differs, or return None if all agree."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs instead of {len(expected)}"
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if difference := _difference(ours, np.asarray(theirs), tolerance):
            return f"output {name!r} {difference}"
    return None


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, not {expected.dtype}"
    quantised = tolerance >= QUANTISED_TOLERANCE and expected.dtype.name in ("int8", "uint8")
    if is_float(expected.dtype.name) or quantised:
        actual, expected = actual.astype("float64"), expected.astype("float64")
        magnitudes = np.abs(expected[np.isfinite(expected)])
        # A sum's rounding error follows the size of its terms, not that of its result.
        typical = float(magnitudes.mean()) if magnitudes.size else 0.0
        if tolerance >= QUANTISED_TOLERANCE:
            typical = float(magnitudes.max(initial=0.0))
        absolute = tolerance * max(typical, _NOISE_FLOOR)
        wrong = ~np.isclose(actual, expected, rtol=tolerance, atol=absolute, equal_nan=True)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return None
    return (
        f"differs in {wrong.sum()} of {wrong.size} values, "
        f"such as {actual[wrong][0]:.6g} for {expected[wrong][0]:.6g}"
    )
