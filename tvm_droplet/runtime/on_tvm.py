"""Call compiled code through TVM's runtime."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm_ffi
from tvm.runtime import Device, Module, Tensor, tensor
from tvm.runtime.vm import VirtualMachine

from ..errors import InputError
from .library import Engine, Library, Origin
from .metadata import Metadata, Signature
from .tensors import ALIGNMENT, aligned_empty
from .threads import call_on_threads

tvm_ffi.register_error(InputError.__name__, InputError)  # as the guards in a kernel raise it


class _KernelEngine:
    """`threads` is `None` for code that starts none here: it is serial, or on an RPC server."""

    def __init__(
        self, module: Module, signature: Signature, device: Device, threads: int | None
    ) -> None:
        self._module, self._signature = module, signature
        self._device, self._threads = device, threads
        self._is_remote = module.kind == "rpc"
        self._shares_memory = not self._is_remote and device.type == "cpu"
        self._turn = contextlib.nullcontext() if self._shares_memory else threading.Lock()
        self._idle = [self._new_entry()]

    def __call__(self, inputs: list[np.ndarray], out: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        work = partial(self._work, inputs, out)
        with self._turn:
            return call_on_threads(self._threads, work) if self._threads else work()

    def _work(self, inputs: list[np.ndarray], out: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        updated = self._signature.updated
        arguments = [
            self._as_tensor(array, is_written=spec.name in updated)
            for spec, array in zip(self._signature.inputs, inputs, strict=True)
        ]
        try:
            entry = self._idle.pop()
        except IndexError:
            entry = self._new_entry()
        try:
            results = list(map(self._as_array, entry(arguments)))
        finally:
            self._idle.append(entry)
        # A result may be a view of a weight, or of an input that one of `out` is too.
        outputs = [result.copy() for result in results]
        for position, array in out.items():
            array[...] = outputs[position]
            outputs[position] = array
        return outputs

    def _as_tensor(self, array: np.ndarray, *, is_written: bool) -> Tensor:
        if not (self._shares_memory and array.dtype.isbuiltin == 1 and array.size):
            return tensor(array, self._device)
        # Older versions of DLPack cannot say that an array is read-only.
        if is_written or array.ctypes.data % ALIGNMENT or not array.flags.writeable:
            array = _aligned_copy(array)
        return tvm_ffi.from_dlpack(array)

    def _as_array(self, result: Tensor) -> np.ndarray:
        if self._shares_memory:
            with contextlib.suppress(BufferError, RuntimeError):  # for ml_dtypes' types
                return np.from_dlpack(result)
        return result.numpy()

    def _new_entry(self) -> Callable[[list[Tensor]], list[Tensor]]:
        kernel = self._module[self._signature.symbol]
        return partial(_call_kernel, kernel, self._signature, self._device)


class _ModelEngine(_KernelEngine):
    def _new_entry(self) -> Callable[[list[Tensor]], list[Tensor]]:
        """A virtual machine holds the state of one call. On a CPU they all share the weights."""
        machine, symbol = VirtualMachine(self._module, self._device), self._signature.symbol
        if self._is_remote:
            return partial(_call_remote_model, machine, symbol)
        main = machine[symbol]
        return lambda arguments: _flatten(main(*arguments))


def library_of(
    module: Module,
    metadata: Metadata,
    device: Device,
    threads: int | None,
    origin: Origin | None = None,
) -> Library:
    kind = _ModelEngine if metadata.kind == "model" else _KernelEngine
    engines: dict[str, Engine] = {
        signature.name: kind(module, signature, device, threads) for signature in metadata.functions
    }
    return Library(metadata.functions, engines, origin)


def model_of(module: Module, signature: Signature, device: Device, threads: int) -> Library:
    """Of a model that has no file."""
    return Library([signature], {signature.name: _ModelEngine(module, signature, device, threads)})


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _call_kernel(
    kernel: Callable[..., object], signature: Signature, device: Device, arguments: list[Tensor]
) -> list[Tensor]:
    if signature.dimensions:
        signature = signature.sized(arguments).signature
    for position, spec in zip(signature.output_positions, signature.outputs, strict=True):
        if spec.name not in signature.updated:
            zeros = np.zeros(spec.fixed_shape, spec.dtype)  # format 1 may write only a part
            arguments.insert(position, tensor(zeros, device))
    kernel(*arguments)
    return [arguments[position] for position in signature.output_positions]


def _call_remote_model(
    machine: VirtualMachine, symbol: str, arguments: list[Tensor]
) -> list[Tensor]:
    machine.set_input(symbol, *arguments)  # RPC cannot return a tuple
    machine.invoke_stateful(symbol)
    return _flatten(machine.get_outputs(symbol))


def _flatten(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [item for field in result for item in _flatten(field)]
