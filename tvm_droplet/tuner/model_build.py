"""A model that is linked in this process, to be timed."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered, schedule
from ..errors import InputError
from ..frontend.sized_checks import stretched
from ..measure.profiling import ModelClock
from ..program.models import in_memory
from ..program.program import Program
from ..runtime.dimensions import Sizes, format_sizes
from ..runtime.tensors import Arrays
from ..targets.target import runnable_here
from ..verify.inputs import draw_inputs


@dataclass(frozen=True, eq=False)
class Built:
    model: Lowered
    program: Program
    clock: ModelClock  # at the usual sizes
    _clocks: dict[str, ModelClock | None] = field(default_factory=dict)

    @staticmethod
    def of(model: Lowered, database: ms.Database | None, target: Target) -> "Built | None":
        """`None` for a model that needs TVM's virtual machine."""
        if (program := schedule(model, database, target).program) is None:
            return None
        return Built.around(model, program, target)

    @staticmethod
    def around(model: Lowered, program: Program, target: Target) -> "Built":
        inputs = [spec.checked(model.reference.inputs[spec.name]) for spec in model.inputs]
        engine = in_memory(program, signature_of(model), runnable_here(target))
        return Built(model, program, ModelClock(engine, inputs))

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        return self.clock.engine([spec.array(arrays[spec.name]) for spec in self.model.inputs], {})

    def clock_at(self, sizes: Sizes) -> ModelClock | None:
        """`None` if the model does not take these sizes together."""
        if self.are_usual(sizes):
            return self.clock
        if (key := format_sizes(sizes)) not in self._clocks:
            self._clocks[key], specs = None, signature_of(self.model).at(sizes).inputs
            inputs = draw_inputs(specs, stretched(self.model.reference.inputs, specs))
            with contextlib.suppress(InputError):
                self._clocks[key] = ModelClock(self.clock.engine, list(inputs.values()))
        return self._clocks[key]

    def are_usual(self, sizes: Sizes) -> bool:
        return all(sizes.get(x.name, x.usual) == x.usual for x in self.model.dimensions)
