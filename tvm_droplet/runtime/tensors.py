"""Descriptions of a function's inputs and outputs, and whether arrays fit them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from ..errors import InputError, suggest

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, under the name that the model or kernel gives it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    #: For an input that indexes a table: the length of the shortest such table.
    index_limit: int | None = None

    @property
    def valid_indices(self) -> range | None:
        """ONNX counts a negative index from the end."""
        return None if self.index_limit is None else range(-self.index_limit, self.index_limit)

    def checked(self, value: Any) -> np.ndarray:
        array, label = np.asarray(value, order="C"), f"input {self.name!r}"
        if array.dtype != self.dtype:
            raise InputError(f"{label} must be {self.dtype}, not {array.dtype}")
        if array.shape != self.shape:
            raise InputError(
                f"{label} must have the shape {format_shape(self.shape)}, "
                f"not {format_shape(array.shape)}"
            )
        if (valid := self.valid_indices) is not None and array.size:
            for index in (int(array.min()), int(array.max())):
                if index not in valid:
                    raise InputError(
                        f"{label} holds the index {index}, but its table has only "
                        f"{valid.stop} entries ({valid.start} to {valid.stop - 1} are in range)"
                    )
        return array


Specs = tuple[TensorSpec, ...]


def specs_of(names: Iterable[str], arrays: Iterable[np.ndarray]) -> Specs:
    return tuple(TensorSpec(n, a.shape, a.dtype.name) for n, a in zip(names, arrays, strict=True))


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def require_known_names(given: Iterable[str], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            hint = suggest(str(name), names)
            raise InputError(f"there is no input {name!r}; the inputs are {_quoted(names)}{hint}")


def ordered_inputs(specs: Sequence[TensorSpec], arrays: Arrays) -> list[np.ndarray]:
    """Return the arrays in the order of ``specs``, or say which one does not fit."""
    names = [spec.name for spec in specs]
    if not isinstance(arrays, Mapping):
        raise InputError(f"the inputs must be a dict of arrays with the keys {_quoted(names)}")
    require_known_names(arrays, names)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"no array was given for the input {_quoted(missing)}")
    return [spec.checked(arrays[spec.name]) for spec in specs]


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
