"""Descriptions of a model's inputs and outputs, and arrays that fit them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from ..errors import InputError

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, under the name that the model gives it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    #: For an input that indexes a table: the length of the shortest such table.
    index_limit: int | None = None


def specs_of(names: Iterable[str], arrays: Iterable[np.ndarray]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(n, a.shape, a.dtype.name) for n, a in zip(names, arrays, strict=True))


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def is_float(dtype: str) -> bool:
    return "float" in dtype


def require_known_names(given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise InputError(f"there is no input {name!r}; the inputs are {_quoted(names)}")


def ordered_inputs(specs: Sequence[TensorSpec], arrays: Arrays) -> list[np.ndarray]:
    """Return the arrays in the order of ``specs``, or say which one does not fit."""
    names = [spec.name for spec in specs]
    if not isinstance(arrays, Mapping):
        raise InputError(f"the inputs must be a dict of arrays with the keys {_quoted(names)}")
    require_known_names(arrays, names)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"no array was given for the input {_quoted(missing)}")
    return [_fitting_array(spec, arrays[spec.name]) for spec in specs]


def sample_inputs(
    specs: Sequence[TensorSpec], seed: int, given: Arrays | None = None, *, positive: bool = False
) -> dict[str, np.ndarray]:
    """Return the ``given`` arrays, completed with seeded ones, after checking them."""
    generator = np.random.default_rng(seed)
    arrays = {spec.name: _draw(spec, generator, positive) for spec in specs} | dict(given or {})
    return dict(zip(arrays, ordered_inputs(specs, arrays), strict=True))


def _draw(spec: TensorSpec, generator: np.random.Generator, positive: bool) -> np.ndarray:
    if is_float(spec.dtype) and positive:
        values: Any = generator.uniform(0.1, 0.9, spec.shape)
    elif is_float(spec.dtype):
        values = generator.standard_normal(spec.shape)
    elif spec.index_limit is not None:
        values = generator.integers(
            min(spec.index_limit, np.iinfo(spec.dtype).max), size=spec.shape
        )
    elif spec.dtype in ("int8", "uint8"):
        values = generator.integers(int(positive), 128, spec.shape)
    else:
        # Wider integers are mostly masks, lengths or indices, for which 0 and 1 are valid.
        values = generator.random(spec.shape) < (1.0 if positive else 0.75)
    return np.asarray(values).astype(spec.dtype)


def _fitting_array(spec: TensorSpec, value: Any) -> np.ndarray:
    array = np.asarray(value, order="C")
    if array.dtype != spec.dtype:
        raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}")
    if array.shape != spec.shape:
        raise InputError(
            f"input {spec.name!r} must have the shape {format_shape(spec.shape)}, "
            f"not {format_shape(array.shape)}"
        )
    if (limit := spec.index_limit) is not None and array.size:
        for index in (int(array.min()), int(array.max())):
            if not -limit <= index < limit:
                raise InputError(
                    f"input {spec.name!r} holds the index {index}, "
                    f"but its table has only {limit} entries"
                )
    return array


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
