"""Descriptions of a function's inputs and outputs, and whether arrays fit them."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from ..errors import InputError, cause, suggest
from .conversion import as_written, converted
from .dimensions import Dimension, Formula, Sizes, evaluate, sizes_in

Arrays = Mapping[str, np.ndarray]
ALIGNMENT = 64  # of bytes, as kernels expect of every tensor
_WORTH_ALIGNING = 1 << 16  # bytes
_UNTYPED = (list, tuple, bool, int, float)
_UNREADABLE = (AttributeError, BufferError, OverflowError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, under the name that the model or kernel gives it."""

    name: str
    shape: tuple[Formula, ...]  # numbers, unless a dimension has a range
    dtype: str
    #: For an input that indexes a table: the length of the shortest such table.
    index_limit: int | None = None
    #: For a truth value that decides the outputs' shapes: its dimension, or that one's size.
    holds: Formula | None = field(default=None, kw_only=True)

    @property
    def valid_indices(self) -> range | None:
        """ONNX counts a negative index from the end."""
        return None if self.index_limit is None else range(-self.index_limit, self.index_limit)

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        if not hasattr(np, self.dtype) and self.dtype != "bool":
            import ml_dtypes  # noqa: F401 (it teaches NumPy "bfloat16", and is slow to import)
        return np.dtype(self.dtype)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """`shape`, for a caller that knows that no dimension has a range, as after `at`."""
        return cast("tuple[int, ...]", self.shape)

    def at(self, sizes: Sizes) -> "TensorSpec":
        shape = tuple(evaluate(size, sizes) for size in self.shape)
        return replace(self, shape=shape, holds=self.holds and evaluate(self.holds, sizes))

    @property
    def shown(self) -> tuple[Formula, ...]:
        """The sizes that it shows: its shape, and any that it holds."""
        return self.shape if self.holds is None else (*self.shape, self.holds)

    def shown_by(self, value: object) -> tuple[int, ...]:
        """The same, of an array."""
        if self.holds is None:
            return tuple(np.shape(value))  # type: ignore[call-overload]
        return (*self.fixed_shape, int(self.checked(value).item()))

    def array(self, value: object) -> np.ndarray:
        return np.asarray(value if type(value) is np.ndarray else self._read(value), order="C")

    def checked(self, value: object) -> np.ndarray:
        array = self.array(value)
        if array.dtype != self.numpy_dtype or array.shape != self.shape:
            raise self._misfit(array, "input")
        if (valid := self.valid_indices) is not None and array.size:
            for index in (int(array.min()), int(array.max())):
                if index not in valid:
                    raise InputError(
                        f"input {self.name!r} holds the index {index}, but its table has only "
                        f"{valid.stop} entries ({valid.start} to {valid.stop - 1} are in range)"
                    )
        return array

    def destination(self, value: Any) -> np.ndarray:
        """The memory of a caller's tensor, for this output to be written to."""
        try:
            array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
        except _UNREADABLE as error:
            raise InputError(f"output {self.name!r} needs a CPU's array: {cause(error)}") from None
        if array.dtype != self.numpy_dtype or array.shape != self.shape:
            raise self._misfit(array, "output")
        if not (array.flags.writeable and array.flags.c_contiguous):
            hint = "" if array is value else "; before NumPy 2.3, pass the tensor's own NumPy view"
            raise InputError(
                f"output {self.name!r} needs an array that is writable and contiguous{hint}"
            )
        return array

    def _read(self, value: object) -> np.ndarray:
        try:
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
                return np.from_dlpack(value)
            if isinstance(value, np.generic) or not isinstance(value, _UNTYPED):
                return np.asarray(value)
            array = as_written(value, self.numpy_dtype)
        except _UNREADABLE as error:
            raise InputError(f"input {self.name!r} cannot be read: {cause(error)}") from None
        return converted(array, self.numpy_dtype, self.name)

    def _misfit(self, array: np.ndarray, role: str) -> InputError:
        if array.dtype != self.numpy_dtype:
            return InputError(f"{role} {self.name!r} must be {self.dtype}, not {array.dtype}")
        return InputError(
            f"{role} {self.name!r} must have the shape {format_shape(self.shape)}, "
            f"not {format_shape(array.shape)}"
        )


Specs = tuple[TensorSpec, ...]


def specs_of(names: Iterable[str], arrays: Iterable[np.ndarray]) -> Specs:
    return tuple(TensorSpec(n, a.shape, a.dtype.name) for n, a in zip(names, arrays, strict=True))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    room = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, "uint8")
    return np.ndarray(shape, dtype, room, -room.ctypes.data % ALIGNMENT)


def empty_output(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A library writes one that is not aligned elsewhere, and then copies it."""
    is_large = math.prod(shape) * dtype.itemsize >= _WORTH_ALIGNING
    return aligned_empty(shape, dtype) if is_large else np.empty(shape, dtype)


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def sizes_shown(
    specs: Sequence[TensorSpec], dimensions: Sequence[Dimension], given: Arrays
) -> Sizes:
    """By the arrays of some of these inputs."""
    shown = {spec.name: spec.shown_by(given[spec.name]) for spec in specs if spec.name in given}
    return sizes_in(dimensions, {spec.name: spec.shown for spec in specs}, shown)


def require_known_names(given: Iterable[str], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            hint = suggest(str(name), names)
            raise InputError(f"there is no input {name!r}; the inputs are {_quoted(names)}{hint}")


def ordered_inputs(specs: Sequence[TensorSpec], arrays: Arrays) -> list[np.ndarray]:
    """Return the arrays in the order of ``specs``, or say which one does not fit."""
    if type(arrays) is not dict or len(arrays) != len(specs):
        require_all(specs, arrays)
    try:
        return [spec.checked(arrays[spec.name]) for spec in specs]
    except KeyError:
        require_all(specs, arrays)
        raise


def as_arrays(specs: Sequence[TensorSpec], feeds: Arrays) -> dict[str, np.ndarray]:
    """One for each, in their order. Their sizes are not checked yet."""
    require_all(specs, feeds)
    return {spec.name: spec.array(feeds[spec.name]) for spec in specs}


def require_all(specs: Sequence[TensorSpec], arrays: Arrays, optional: Container[int] = ()) -> None:
    """But for those at some positions."""
    names = [spec.name for spec in specs]
    if not isinstance(arrays, Mapping):
        raise InputError(f"the inputs must be a dict of arrays with the keys {_quoted(names)}")
    require_known_names(arrays, names)
    if missing := [x for at, x in enumerate(names) if x not in arrays and at not in optional]:
        raise InputError(f"no array was given for the input {_quoted(missing)}")


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
