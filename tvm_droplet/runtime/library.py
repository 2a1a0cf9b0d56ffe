"""Compiled code as Python objects that take and return NumPy arrays."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import InputError
from .metadata import Signature
from .tensors import Arrays, TensorSpec, ordered_inputs
from .threads import call_on_threads

_Invoke = Callable[[list[tvm.runtime.Tensor]], Sequence[tvm.runtime.Tensor]]


@dataclass(frozen=True)
class Place:
    device: Any
    threads: int | None  # `None` on an RPC server, whose threads are its own


class Function:
    """A compiled model or kernel."""

    def __init__(self, signature: Signature, place: Place, invoke: _Invoke) -> None:
        self._signature = signature
        self._place = place
        self._invoke = invoke
        # TVM's virtual machine keeps the state of a call in itself.
        self._lock = threading.Lock()

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Compute the outputs, in the model's order, from inputs under the model's names."""
        arrays, threads = ordered_inputs(self._signature.inputs, inputs), self._place.threads
        tensors = [tvm.runtime.tensor(array, self._place.device) for array in arrays]
        with self._lock:
            invoke = partial(self._invoke, tensors)
            outputs = call_on_threads(threads, invoke) if threads else invoke()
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


class Library:
    """A loaded library. Call it if it holds one function, and index it by name otherwise."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = dict(functions)

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        """Compute the outputs, in the model's order, from inputs under the model's names."""
        return self._only_function().run(inputs)

    def __call__(self, *inputs: np.ndarray) -> Any:
        """Take the inputs by position. Return the one output, or a tuple of several."""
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


def model_function(module: tvm.runtime.Module, signature: Signature, place: Place) -> Function:
    machine, name = relax.VirtualMachine(module, place.device), signature.symbol
    if place.threads:
        entry = machine[name]
        return Function(signature, place, lambda tensors: _flatten(entry(*tensors)))

    def invoke_remotely(tensors: list[tvm.runtime.Tensor]) -> list[tvm.runtime.Tensor]:
        machine.set_input(name, *tensors)  # RPC cannot return a tuple
        machine.invoke_stateful(name)
        return _flatten(machine.get_outputs(name))

    return Function(signature, place, invoke_remotely)


def kernel_function(module: tvm.runtime.Module, signature: Signature, place: Place) -> Function:
    entry = module[signature.symbol]

    def invoke(tensors: list[tvm.runtime.Tensor]) -> list[tvm.runtime.Tensor]:
        outputs = [_zeros(spec, place.device) for spec in signature.outputs]
        by_position = dict(zip(signature.output_positions, outputs, strict=True))
        arguments = list(tensors)
        for position in sorted(by_position):
            arguments.insert(position, by_position[position])
        entry(*arguments)
        return outputs

    return Function(signature, place, invoke)


def _zeros(spec: TensorSpec, device: Any) -> tvm.runtime.Tensor:
    """A kernel may add to its output, or write only a part of it."""
    return tvm.runtime.tensor(np.zeros(spec.shape, spec.dtype), device)


def _flatten(result: Any) -> list[tvm.runtime.Tensor]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result]
    return [tensor for field in result for tensor in _flatten(field)]
