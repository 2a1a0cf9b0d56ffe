"""A sketch that knows its tiled blocks, and on a CPU has an axis for their odd vectors."""

import math
from collections.abc import Sequence

import tvm
from tvm.s_tir import SBlockRealize, Schedule, Trace
from tvm.s_tir.meta_schedule.postproc import Postproc

from ..loops.loop_nest import STRUCTURE, Loop, LoopNest, nodes_of, repackable_tensors, uses
from ..loops.registers import is_power_of_two
from .axes import WholeVectors
from .core.axes import Values
from .core.sketch import REFUSALS
from .named_sketch import NamedSketch
from .vector_split import MARK, split_odd_vectors


class TiledSketch(NamedSketch):
    def __init__(self, mod: tvm.IRModule, trace: Trace, on_cpu: bool) -> None:
        #: For each block with spatial loops inside its reductions: its loops, by their axes.
        self.blocks: dict[str, dict[int, Loop]] = {}
        #: For those of a CPU: the axis of the last spatial loop that has more than one step.
        self.vector_axes: dict[str, int] = {}
        super().__init__(mod, trace, "vector width" if on_cpu else "threads")
        for index, statement in self.tiled_loops.items():
            if loop := _analysed(statement, mod):
                self.blocks.setdefault(loop.nest.name, {})[index] = loop
                if on_cpu and not loop.is_reduction and math.prod(self.example[index]) > 1:
                    self.vector_axes[loop.nest.name] = index
        if self.vector_axes:
            self.axes.append(WholeVectors())  # the only axis without an instruction
            self.example += (self._is_odd(self.example),)

    def read(self, trace: Trace) -> Values:
        values = super().read(trace)
        if not self.vector_axes:
            return values
        later = trace.insts[len(self._instructions) :]
        return (*values, self._is_odd(values) and all(inst.kind.name != MARK for inst in later))

    def register_tiles(self, values: Values) -> list[list[int]]:
        """For each tiled block, the innermost sizes of its spatial loops of several steps."""
        return [
            [
                values[index][-1]
                for index, loop in loops.items()
                if not loop.is_reduction and math.prod(values[index]) > 1
            ]
            for loops in self.blocks.values()
        ]

    def replay(self, values: Values, postprocs: Sequence[Postproc], seed: int) -> Schedule | None:
        schedule = super().replay(values, postprocs, seed)
        if schedule is not None and self.vector_axes and not (values[-1] and self._is_odd(values)):
            try:
                split_odd_vectors(schedule)
            except REFUSALS:
                return None
        return schedule

    def _is_odd(self, values: Values) -> bool:
        return not all(is_power_of_two(values[i][-1]) for i in self.vector_axes.values())


def _analysed(loop: tvm.tirx.For, mod: tvm.IRModule) -> Loop | None:
    for realize in nodes_of(loop, SBlockRealize):
        if str(realize.block.annotations.get(STRUCTURE, "")).endswith("RS"):
            for position, value in enumerate(realize.iter_values):
                if uses(value, loop.loop_var):
                    nest = LoopNest(realize.block, repackable_tensors(realize.block, mod))
                    return nest.loop(position)
    return None
