"""Call a deployed library through its C interface. This is the `load()` of a wheel."""

import ctypes
import json
import os
import platform
import struct
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, require_count
from .cores import thread_count
from .dimensions import Sizes
from .library import Library, Origin
from .metadata import DEPLOYMENT
from .snapshot import Snapshot, close_code, snapshot_of
from .state import Placed, State
from .tensors import empty_output

_BAD_INPUT = 2  # the status for that in the C interface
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
        self._has_optional_outputs = file.metadata.optional_outputs
        self._step = self.function("step") if signature.carried else None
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
        outputs = [out[at] if at in out else empty_output(*kind) for at, kind in enumerate(kinds)]
        if status := self._run(self._model, _pointers(inputs), _pointers(outputs), *sizes):
            raise self.error(status)
        return outputs

    def step(
        self,
        inputs: Placed,
        outputs: Placed,
        sizes: Sizes,
        state: ctypes.c_void_p | None,
        last_only: bool,
    ) -> None:
        """With only some of the tensors."""
        signature = self._signature
        if not self._has_optional_outputs:  # an earlier release's library writes them all
            specs = enumerate(signature.at(sizes).outputs)
            outputs = {at: empty_output(x.fixed_shape, x.numpy_dtype) for at, x in specs} | dict(
                outputs
            )
        numbers = [sizes[x.name] for x in signature.dimensions]
        tensors = _table(inputs, len(signature.inputs)), _table(outputs, len(signature.outputs))
        packed = struct.pack(f"{len(numbers)}q", *numbers)
        if self._step:
            status = self._step(self._model, state, *tensors, packed, int(last_only))
        else:
            status = self._run(self._model, *tensors, *([packed] if numbers else []))
        if status:
            raise self.error(status)

    def new_state(self) -> State:
        carried = self._signature.carried
        assert carried is not None
        address = self.function("new_state", ctypes.c_void_p)()
        return State(self, address, carried.context(self._signature.dimensions))

    def function(self, name: str, result: Any = ctypes.c_int) -> Any:
        """One of its C interface, with the type of its result."""
        function = self.code[f"{self._prefix}_{name}"]
        function.restype = result
        return function

    def poison(self, is_on: bool) -> None:
        """While it is on, a call first fills its outputs and its scratch memory with NaN."""
        self.code[f"{self._prefix}_poison"](is_on)

    def rest(self) -> None:
        """Send its threads to sleep now. They would spin for a while, in wait for the next call."""
        self._rest(self._model)

    @cached_property
    def _rest(self) -> Any:
        return self.function("rest", None)

    def kernels(self) -> list[dict[str, Any]] | None:
        """What each entry of a profile stands for. An earlier release's library has none."""
        if (describe := getattr(self.code, f"{self._prefix}_kernels", None)) is None:
            return None
        describe.restype = ctypes.c_char_p
        return list(json.loads(describe(self._model)))

    def profile(self, inputs: list[np.ndarray], secs: np.ndarray) -> None:
        """Call it, and add each kernel's time to its entry."""
        kinds, sizes = self._sized(inputs) if self._signature.dimensions else (self._outputs, ())
        outputs = [empty_output(*kind) for kind in kinds]
        arguments = _pointers(inputs), _pointers(outputs), ctypes.c_void_p(secs.ctypes.data)
        if status := getattr(self.code, f"{self._prefix}_profile")(self._model, *arguments, *sizes):
            raise self.error(status)

    def _sized(self, inputs: list[np.ndarray]) -> tuple[list[_Kind], tuple[bytes, ...]]:
        """The outputs' shapes and types, and the one more argument that the C functions take."""
        sizes, signature = self._signature.sized(inputs)
        kinds = [(spec.fixed_shape, spec.numpy_dtype) for spec in signature.outputs]
        return kinds, (struct.pack(f"{len(sizes)}q", *sizes),)

    def error(self, status: int) -> Exception:
        message = self._last_error().decode(errors="replace")
        return (InputError if status == _BAD_INPUT else RuntimeError)(message)


def _pointers(arrays: list[np.ndarray]) -> bytes:
    pointers = b""
    for array in arrays:
        try:
            pointers += _pack(_address(_view(array)))
        except (TypeError, ValueError):  # the quick way takes no read-only or empty array
            pointers += _pack(array.ctypes.data)
    return pointers


def _table(arrays: Placed, count: int) -> bytes:
    """With null pointers for the others."""
    pointers = [_pack(0)] * count
    for position, array in arrays.items():
        pointers[position] = _pointers([array])
    return b"".join(pointers)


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
