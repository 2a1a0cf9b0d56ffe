"""Give numbers an input's type only if that keeps them, whatever the version of NumPy."""

from numbers import Integral

import numpy as np

from ..errors import InputError

# Even a float of four bits rounds by no more than this. Beyond its range, a type is further off.
_COARSEST_ROUNDING = 0.25


def as_written(numbers: object, dtype: np.dtype) -> np.ndarray:
    """Python's numbers, or lists of them, as an array to be `converted` to `dtype`."""
    array = np.asarray(numbers)
    if array.dtype == np.float64 and not _is_float(dtype):
        # NumPy makes floats of an empty list, and of one with both 1 and 2**63.
        items = np.asarray(numbers, object)
        if all(isinstance(item, Integral) and int(item) >= 0 for item in items.flat):
            return items.astype(np.uint64)
    return array


def converted(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Whole numbers stay exact, and floats are rounded to the nearest within the type's range."""
    if array.dtype == dtype:
        return array
    refusal = f"input {name!r} must be {dtype}, not {array.dtype}"
    is_whole = array.dtype.kind in "biu"
    if not is_whole and not (_is_float(array.dtype) and _is_float(dtype)):
        raise InputError(refusal)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if is_whole:
            is_kept = result.astype(object) == array.astype(object)  # Python compares exactly
        else:
            after, before = result.astype(np.float64), array.astype(np.float64)
            slack = _COARSEST_ROUNDING
            is_kept = np.isclose(after, before, rtol=slack, atol=slack, equal_nan=True)
    if not np.all(is_kept):
        raise InputError(f"{refusal}, and {dtype} cannot hold {array.flat[np.argmin(is_kept)]}")
    return result


def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # NumPy has no kind for those of ml_dtypes
