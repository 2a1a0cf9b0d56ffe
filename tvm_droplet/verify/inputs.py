"""Valid, seeded values for a kernel's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from ..errors import InputError, suggest
from .parameters import Parameter

Supplied = Mapping[str | int, np.ndarray]

_WIDE_INTEGER_LIMIT = 100  # sums of their products stay far from overflow


def numpy_dtype(dtype: str) -> np.dtype:
    try:
        return np.dtype(getattr(ml_dtypes, dtype, dtype))
    except TypeError:
        raise InputError(f"tensors of type {dtype} cannot be filled from NumPy") from None


def is_float(dtype: str) -> bool:
    return "float" in dtype


def make_arguments(
    parameters: Sequence[Parameter], supplied: Supplied, *, seed: int = 0, positive: bool = False
) -> list[np.ndarray]:
    """An array for every parameter. Outputs get values too, so that a missed write shows."""
    rng = np.random.default_rng(seed)
    arrays = []
    for position, parameter in enumerate(parameters):
        given = supplied.get(parameter.name, supplied.get(position))
        drawn = _draw(parameter, rng, positive) if given is None else checked(parameter, given)
        arrays.append(np.asarray(drawn, numpy_dtype(parameter.dtype), order="C"))
    return arrays


def checked(parameter: Parameter, given: np.ndarray) -> np.ndarray:
    array = np.asarray(given)
    if array.shape != parameter.shape or array.dtype != numpy_dtype(parameter.dtype):
        raise InputError(
            f"input '{parameter.name}' must be {parameter.dtype} {list(parameter.shape)}, "
            f"not {array.dtype} {list(array.shape)}"
        )
    safe = parameter.index_range if parameter.is_unguarded and array.size else None
    if safe is not None and not safe.start <= array.min() <= array.max() < safe.stop:
        raise InputError(
            f"input '{parameter.name}' holds indices from {array.min()} to {array.max()}, "
            f"and only {safe.start} to {safe.stop - 1} are in range"
        )
    return array


def check_supplied(parameters: Sequence[Parameter], supplied: Supplied) -> None:
    """Refuse inputs that fit none of these parameters, before any time is spent."""
    names = [parameter.name for parameter in parameters]
    for key, array in supplied.items():
        if key not in names:
            raise InputError(
                f"no parameter is named '{key}' (there are {', '.join(dict.fromkeys(names))})"
                + suggest(str(key), names)
            )
        for parameter in parameters:
            if parameter.name == key:
                checked(parameter, array)


def guess_parameters(tensors: Sequence[tuple[str, tuple[int, ...]]]) -> list[Parameter]:
    """Parameters from types and shapes alone, where any integer might be an index or a divisor."""
    parameters = []
    for position, (dtype, shape) in enumerate(tensors):
        others = [
            n for i, (_, other) in enumerate(tensors) if i != position for n in other if n > 1
        ]
        safe = range(1, min(others, default=2)) if "int" in dtype else None
        parameters.append(Parameter(f"#{position}", shape, dtype, index_range=safe))
    return parameters


def _draw(parameter: Parameter, rng: np.random.Generator, positive: bool) -> np.ndarray:
    dtype, shape = numpy_dtype(parameter.dtype), parameter.shape
    if parameter.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if is_float(parameter.dtype):
        unit = rng.random(shape, np.float32)
        unsigned = positive or ml_dtypes.finfo(dtype).min > 0
        return np.asarray(0.25 + 0.75 * unit if unsigned else 2 * unit - 1)
    limits = ml_dtypes.iinfo(dtype)
    if parameter.index_range is not None:
        stop = min(parameter.index_range.stop, int(limits.max) + 1)
        return rng.integers(parameter.index_range.start, stop, shape)
    low, high = int(limits.min), int(limits.max)  # bytes take every value: saturation must show
    if dtype.itemsize > 1:
        low, high = max(low, -_WIDE_INTEGER_LIMIT), _WIDE_INTEGER_LIMIT
    values = rng.integers(low, high, shape, np.int16, endpoint=True)
    return np.where(values == 0, 1, values)  # it may be a divisor
