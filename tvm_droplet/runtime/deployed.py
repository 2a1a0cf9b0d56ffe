"""Call a deployed library through its C interface. This is the `load()` of a wheel."""

import ctypes
import json
import math
import os
import platform
import struct
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, require_count
from .cores import thread_count
from .library import Library, Origin
from .metadata import DEPLOYMENT
from .snapshot import Snapshot, close_code, snapshot_of
from .tensors import aligned_empty

_BAD_INPUT = 2  # the status for that in the C interface
_WORTH_ALIGNING = 1 << 16  # bytes
_Kind = tuple[tuple[int, ...], np.dtype]  # an array's shape and type
_view: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_address, _pack = ctypes.addressof, struct.Struct("P").pack


class NativeEngine:
    """`cpu` names the code to run, in place of the best that the file has for this machine.

    What the code `needs` is kept for as long as it is loaded.
    """

    def __init__(
        self, file: Snapshot, threads: int | None, cpu: str | None = None, needs: object = None
    ) -> None:
        if file.metadata.architecture != platform.machine():
            raise InputError(
                f"{file.path} is for {file.metadata.architecture}, "
                f"and this machine is {platform.machine()}"
            )
        thread_count(threads)  # for its errors; the library applies the limits itself
        (signature,), code = file.metadata.functions, file.open_code()
        prefix = file.metadata.prefix
        self._signature, run = signature, "run_sized" if signature.dimensions else "run"
        create, destroy, self._run, self._last_error = (
            code[f"{prefix}_{name}"] for name in ("create_for", "destroy", run, "last_error")
        )
        self.code, self._prefix, self._needs = code, prefix, needs
        create.restype, self._last_error.restype = ctypes.c_void_p, ctypes.c_char_p
        self._model = model = ctypes.c_void_p(
            create(min(threads or 0, 1 << 30), cpu and cpu.encode())
        )

        def release() -> None:
            destroy(model)
            close_code(code)

        # At exit, other threads may still be calling it.
        weakref.finalize(self, release).atexit = False
        if not model:
            raise InputError(f"cannot load {file.path}: {self._last_error().decode()}")
        self._outputs = [(spec.fixed_shape, spec.numpy_dtype) for spec in signature.outputs]

    def __call__(self, inputs: list[np.ndarray], out: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        kinds, sizes = self._sized(inputs) if self._signature.dimensions else (self._outputs, ())
        outputs = [out[at] if at in out else _empty(*kind) for at, kind in enumerate(kinds)]
        if status := self._run(self._model, _pointers(inputs), _pointers(outputs), *sizes):
            raise self._error(status)
        return outputs

    def poison(self, is_on: bool) -> None:
        """While it is on, a call first fills its outputs and its scratch memory with NaN."""
        self.code[f"{self._prefix}_poison"](is_on)

    def kernels(self) -> list[dict[str, Any]] | None:
        """What each entry of a profile stands for. An earlier release's library has none."""
        if (describe := getattr(self.code, f"{self._prefix}_kernels", None)) is None:
            return None
        describe.restype = ctypes.c_char_p
        return list(json.loads(describe(self._model)))

    def profile(self, inputs: list[np.ndarray], secs: np.ndarray) -> None:
        """Call it, and add each kernel's time to its entry."""
        kinds, sizes = self._sized(inputs) if self._signature.dimensions else (self._outputs, ())
        outputs = [_empty(*kind) for kind in kinds]
        arguments = _pointers(inputs), _pointers(outputs), ctypes.c_void_p(secs.ctypes.data)
        if status := getattr(self.code, f"{self._prefix}_profile")(self._model, *arguments, *sizes):
            raise self._error(status)

    def _sized(self, inputs: list[np.ndarray]) -> tuple[list[_Kind], tuple[bytes, ...]]:
        """The outputs' shapes and types, and the one more argument that the C functions take."""
        sizes, signature = self._signature.sized(inputs)
        kinds = [(spec.fixed_shape, spec.numpy_dtype) for spec in signature.outputs]
        return kinds, (struct.pack(f"{len(sizes)}q", *sizes),)

    def _error(self, status: int) -> Exception:
        message = self._last_error().decode(errors="replace")
        return (InputError if status == _BAD_INPUT else RuntimeError)(message)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The library writes an output that is not aligned elsewhere, and then copies it."""
    is_large = math.prod(shape) * dtype.itemsize >= _WORTH_ALIGNING
    return aligned_empty(shape, dtype) if is_large else np.empty(shape, dtype)


def _pointers(arrays: list[np.ndarray]) -> bytes:
    pointers = b""
    for array in arrays:
        try:
            pointers += _pack(_address(_view(array)))
        except (TypeError, ValueError):  # the quick way takes no read-only or empty array
            pointers += _pack(array.ctypes.data)
    return pointers


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Library:
    """Open a deployed library. It is native code: load only files that you trust."""
    threads = require_count("threads", threads)
    with snapshot_of(Path(path).expanduser()) as file:
        if file.metadata.kind != DEPLOYMENT:
            raise InputError(f"{path} needs TVM: open it with tvm_droplet.load(), or deploy it")
        return deployed_library(file, Origin(load, file.path.absolute(), file.stamp, threads))


def deployed_library(file: Snapshot, origin: Origin) -> Library:
    (signature,) = file.metadata.functions
    return Library([signature], {signature.name: NativeEngine(file, origin.threads)}, origin)
