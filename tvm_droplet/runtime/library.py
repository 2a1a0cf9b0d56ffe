"""Compiled code as Python objects that take and return NumPy arrays."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tvm.runtime import Device, Module, Tensor, tensor
from tvm.runtime.vm import VirtualMachine

from ..errors import InputError
from .metadata import Metadata, Signature
from .tensors import Arrays, ordered_inputs
from .threads import call_on_threads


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

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Compute the outputs, in the model's order, from inputs under the model's names."""
        arrays = ordered_inputs(self._signature.inputs, inputs)
        invoke = partial(self._invoke, [tensor(array, self._device) for array in arrays])
        with self._lock:
            outputs = call_on_threads(self._threads, invoke) if self._threads else invoke()
            return [output.numpy() for output in outputs]

    def __call__(self, *inputs: np.ndarray) -> Any:
        """Take the inputs by position. Return the one output, or a tuple of several."""
        names = [spec.name for spec in self._signature.inputs]
        if len(inputs) != len(names):
            raise InputError(
                f"{self._signature.name} takes {len(names)} inputs ({', '.join(names)}), "
                f"not {len(inputs)}"
            )
        outputs = self.run(dict(zip(names, inputs, strict=True)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _invoke(self, arguments: list[Tensor]) -> list[Tensor]:
        # Zeros, for a kernel may add to its output, or write only a part of it.
        specs, positions = self._signature.outputs, self._signature.output_positions
        outputs = [tensor(np.zeros(spec.shape, spec.dtype), self._device) for spec in specs]
        for position, output in zip(positions, outputs, strict=True):
            arguments.insert(position, output)
        self._entry(*arguments)
        return outputs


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
