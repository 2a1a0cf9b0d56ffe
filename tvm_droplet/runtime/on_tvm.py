"""Compiled code as Python objects that take and return NumPy arrays."""

import logging
import threading
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import tvm_ffi
from tvm.runtime import Device, Module, Tensor, tensor
from tvm.runtime.vm import VirtualMachine

from ..errors import InputError
from .metadata import Metadata, Signature
from .tensors import Arrays, ordered_inputs
from .threads import call_on_threads

logger = logging.getLogger(__name__)
tvm_ffi.register_error(InputError.__name__, InputError)  # as the guards in a kernel raise it


class Function:
    """A compiled kernel. `threads` is `None` on an RPC server, whose threads are its own."""

    def __init__(
        self, module: Module, signature: Signature, device: Device, threads: int | None
    ) -> None:
        self._module, self._signature = module, signature
        self._device, self._threads = device, threads
        self._entry = module[signature.symbol]
        # TVM's virtual machine keeps the state of a call in itself.
        self._lock = threading.Lock()
        self._warn_once = cache(logger.warning)

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Compute the outputs, in the model's order, from inputs under the model's names."""
        if self._signature.updated and isinstance(inputs, Mapping):
            inputs = {**self._zeros_for_missing(inputs), **inputs}
        arrays = ordered_inputs(self._signature.inputs, inputs)
        invoke = partial(self._invoke, [tensor(array, self._device) for array in arrays])
        with self._lock:
            outputs = call_on_threads(self._threads, invoke) if self._threads else invoke()
            return [output.numpy() for output in outputs]

    def __call__(self, *inputs: np.ndarray) -> Any:
        """Take the inputs by position. Return the one output, or a tuple of several."""
        names = [spec.name for spec in self._signature.inputs]
        if len(inputs) == len(names) - len(updated := self._signature.updated):
            names = [name for name in names if name not in updated]
        if len(inputs) != len(names):
            raise InputError(
                f"{self._signature.name} takes {len(names)} inputs ({', '.join(names)}), "
                f"not {len(inputs)}"
            )
        outputs = self.run(dict(zip(names, inputs, strict=True)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _zeros_for_missing(self, inputs: Arrays) -> Arrays:
        """Callers of a kernel that adds to its output may count on its starting from zeros."""
        updated = self._signature.updated
        missing = [s for s in self._signature.inputs if s.name in updated and s.name not in inputs]
        for spec in missing:
            self._warn_once("%r is updated in place, and starts from zeros unless given", spec.name)
        return {spec.name: np.zeros(spec.shape, spec.dtype) for spec in missing}

    def _invoke(self, arguments: list[Tensor]) -> list[Tensor]:
        positions = self._signature.output_positions
        for position, spec in zip(positions, self._signature.outputs, strict=True):
            if spec.name not in self._signature.updated:
                zeros = np.zeros(spec.shape, spec.dtype)  # for format 1, if it writes only a part
                arguments.insert(position, tensor(zeros, self._device))
        self._entry(*arguments)
        return [arguments[position] for position in positions]


class ModelFunction(Function):
    """A compiled model, which returns its outputs."""

    def __init__(
        self, module: Module, signature: Signature, device: Device, threads: int | None
    ) -> None:
        super().__init__(VirtualMachine(module, device), signature, device, threads)

    def _invoke(self, arguments: list[Tensor]) -> list[Tensor]:
        if self._threads:
            return _flatten(self._entry(*arguments))
        self._module.set_input(self._signature.symbol, *arguments)  # RPC cannot return a tuple
        self._module.invoke_stateful(self._signature.symbol)
        return _flatten(self._module.get_outputs(self._signature.symbol))


class Library:
    """A loaded library. It stands for its one `Function`. With several, index it by name."""

    def __init__(
        self, module: Module, metadata: Metadata, device: Device, threads: int | None
    ) -> None:
        kind = ModelFunction if metadata.kind == "model" else Function
        self._functions = {s.name: kind(module, s, device, threads) for s in metadata.functions}

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        return self._only_function().run(inputs)

    def __call__(self, *inputs: np.ndarray) -> Any:
        return self._only_function()(*inputs)

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise InputError(f"the library has no {name!r}; it holds {', '.join(self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def _only_function(self) -> Function:
        first, *others = self._functions
        if others:
            raise InputError(
                f"the library holds {', '.join(self)}; choose one, as in library[{first!r}]"
            )
        return self._functions[first]


def _flatten(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [item for field in result for item in _flatten(field)]
