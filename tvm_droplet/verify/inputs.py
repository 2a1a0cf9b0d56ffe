"""Valid, seeded values for the inputs of a kernel or a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import InputError
from ..runtime.conversion import converted
from ..runtime.tensors import TensorSpec, require_known_names

#: The user's arrays, by an input's name or position.
Given = Mapping[Any, np.ndarray]
#: The values to draw from, for an integer input that is not known to index a table.
Integers = Callable[[TensorSpec], Sequence[int]]


def kernel_integers(spec: TensorSpec) -> Sequence[int]:
    """Never zero, which may divide. Bytes take every value, so that saturation shows.

    Wider ones stay so small that sums of their products do not overflow.
    """
    limit = 255 if numpy_dtype(spec.dtype).itemsize == 1 else 100
    return [*range(-limit, 0), *range(1, limit + 1)]


def model_integers(spec: TensorSpec) -> Sequence[int]:
    """Wider ones than bytes are mostly masks, lengths or indices, for which 0 and 1 are valid."""
    return range(128) if numpy_dtype(spec.dtype).itemsize == 1 else (0, 1, 1, 1)


def numpy_dtype(dtype: str) -> np.dtype:
    try:
        return np.dtype(getattr(ml_dtypes, dtype, dtype))
    except TypeError:
        raise InputError(f"tensors of type {dtype} cannot be filled from NumPy") from None


def is_float(dtype: str) -> bool:
    return "float" in dtype


def check_given(specs: Sequence[TensorSpec], given: Given) -> None:
    """Refuse arrays that fit none of these inputs, before any time is spent."""
    require_known_names(given, [spec.name for spec in specs])
    for spec in specs:
        if spec.name in given:
            fitted(spec, given[spec.name])


def fitted(spec: TensorSpec, given: object) -> np.ndarray:
    """NumPy makes 64 bits of numbers unasked, so such arrays take the input's type if they fit."""
    array = spec.array(given)
    if array.dtype.name == ("float64" if is_float(spec.dtype) else "int64"):
        array = converted(array, numpy_dtype(spec.dtype), spec.name)
    return spec.checked(array)


def draw_inputs(
    specs: Sequence[TensorSpec],
    given: Given,
    integers: Integers = model_integers,
    *,
    seed: int = 0,
    positive: bool = False,
) -> dict[str, np.ndarray]:
    """The `given` arrays, completed with seeded ones."""
    rng, arrays = np.random.default_rng(seed), {}
    for position, spec in enumerate(specs):
        array = given.get(spec.name, given.get(position))
        if array is None:
            array = np.asarray(_draw(spec, integers, rng, positive), numpy_dtype(spec.dtype))
        arrays[spec.name] = fitted(spec, array)
    return arrays


def _draw(
    spec: TensorSpec, integers: Integers, rng: np.random.Generator, positive: bool
) -> np.ndarray:
    dtype = numpy_dtype(spec.dtype)
    if spec.holds is not None:
        return np.full(spec.fixed_shape, spec.holds)
    if spec.dtype == "bool":
        return rng.random(spec.fixed_shape) < (1.0 if positive else 0.75)
    if is_float(spec.dtype):
        if positive or ml_dtypes.finfo(dtype).min > 0:
            return 0.1 + 0.8 * rng.random(spec.fixed_shape, np.float32)
        return rng.standard_normal(spec.fixed_shape, np.float32)
    limits = ml_dtypes.iinfo(dtype)
    if spec.index_limit is not None:
        return rng.integers(min(spec.index_limit, int(limits.max) + 1), size=spec.fixed_shape)
    least = 1 if positive else int(limits.min)
    values = np.array([n for n in integers(spec) if least <= n <= int(limits.max)], dtype)
    return values[rng.integers(len(values), size=spec.fixed_shape, dtype=np.int16)]
