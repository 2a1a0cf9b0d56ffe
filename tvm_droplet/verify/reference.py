"""Inputs, and the outputs that a kernel or a model has to give for them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from ..errors import InputError
from ..runtime.tensors import Arrays, TensorSpec
from ..schedules.loop_nest import nests_of, tensor_dtypes
from .agreement import Tolerance, mismatch, schedule_tolerance
from .inputs import Given, Integers, draw_inputs, kernel_integers, model_integers
from .parameters import parameters_of

#: Computes a kernel's or a model's outputs.
Run = Callable[[Arrays], list[np.ndarray]]


@dataclass(frozen=True, eq=False)
class Reference:
    inputs: Arrays
    outputs: Sequence[np.ndarray]
    output_names: Sequence[str]
    tolerance: Tolerance

    def mismatch(self, outputs: Sequence[np.ndarray]) -> str | None:
        """Describe the first of these outputs that is wrong, if any is."""
        if len(outputs) != len(self.outputs):
            return f"there are {len(outputs)} outputs instead of {len(self.outputs)}"
        for name, actual, expected in zip(self.output_names, outputs, self.outputs, strict=True):
            if fault := mismatch(actual, expected, self.tolerance):
                return f"output {name!r} {fault}"
        return None


def compute_reference(
    run: Run,
    specs: Sequence[TensorSpec],
    given: Given,
    output_names: Sequence[str],
    tolerance: Tolerance,
    integers: Integers = model_integers,
    seed: int = 0,
) -> Reference:
    """Complete the `given` inputs with seeded ones, and see what `run` makes of them."""
    inputs, outputs = draw_inputs(specs, given, integers, seed=seed), None
    with contextlib.suppress(InputError):
        outputs = run(inputs)
    if outputs is None or not all(np.isfinite(array).all() for array in outputs):
        # Divisions by zero, and roots of negative numbers, would leave little to compare.
        inputs = draw_inputs(specs, given, integers, seed=seed, positive=True)
        outputs = run(inputs)
    names = output_names or [f"output{index}" for index in range(len(outputs))]
    return Reference(inputs, outputs, names, tolerance)


class UnscheduledKernel:
    """The reference for every schedule of a kernel."""

    def __init__(self, mod: tvm.IRModule, target: str = "llvm") -> None:
        (self.func,) = mod.functions.values()
        self.parameters = parameters_of(self.func)
        self.module = tvm.tirx.build(mod, tvm.target.Target(target))
        self.secs = 0.0  # of its latest call

    def reference(self, given: Given) -> Reference:
        """Its inputs have values for the outputs too, so that a missed write shows."""
        terms = max((nest.terms for nest in nests_of(self.func)), default=1)
        tolerance = schedule_tolerance(tensor_dtypes(self.func), terms)
        names = [parameter.name for parameter in self.parameters if parameter.is_output]
        return compute_reference(
            self._run, self.parameters, given, names, tolerance, kernel_integers
        )

    def _run(self, arrays: Arrays) -> list[np.ndarray]:
        tensors = {name: tvm.runtime.tensor(array) for name, array in arrays.items()}
        function, start = self.module[self.module.entry_name], time.perf_counter()
        function(*tensors.values())
        self.secs = time.perf_counter() - start
        return [tensors[p.name].numpy() for p in self.parameters if p.is_output]
