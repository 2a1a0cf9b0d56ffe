"""A design space as coordinates: from a trace to its values, and from values to a schedule."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm.ir import IRModule
from tvm.s_tir.schedule import Instruction, Schedule, Trace

from .axes import Choice, Location, Tile, Values

REFUSALS = RuntimeError, ValueError, TypeError, IndexError  # how TVM refuses a schedule


class Sketch:
    """The instructions of `trace` before postprocessing, with its decisions as axes."""

    def __init__(self, mod: IRModule, trace: Trace) -> None:
        self._mod = mod
        steps = itertools.takewhile(lambda inst: inst.kind.name != "EnterPostproc", trace.insts)
        self._instructions = list(steps)
        # Every replay makes new instruction objects, so axes are addressed by position.
        axes = [self._axis_of(inst) for inst in self._instructions]
        self._positions = [position for position, axis in enumerate(axes) if axis]
        self.axes = [axis for axis in axes if axis]

    def read(self, trace: Trace) -> Values:
        instructions, decisions = trace.insts, trace.decisions
        return tuple(self._value_of(instructions[i], decisions) for i in self._positions)

    def replay(self, values: Values, postprocs: Sequence[Any], seed: int) -> Schedule | None:
        """The postprocessed schedule, if it is valid. A value of `None` is sampled."""
        schedule = Schedule(self._mod, seed=seed, error_render_level="none")
        try:
            self._trace(values).apply_to_schedule(schedule, remove_postproc=True)
            schedule.enter_postproc()
            return schedule if all(postproc.apply(schedule) for postproc in postprocs) else None
        except REFUSALS:
            return None

    def _axis_of(self, inst: Instruction) -> Any:
        if inst.kind.name == "SamplePerfectTile":
            levels, limit = map(int, inst.attrs)
            return Tile(levels, limit if limit > 0 else math.inf)
        if inst.kind.name == "SamplePartitionedTile":
            levels, level, multiple = map(int, inst.attrs)
            return Tile(levels, partition=(level, multiple))
        if inst.kind.name == "SampleCategorical":
            return Choice(tuple(i for i, odds in enumerate(inst.attrs[1]) if float(odds) > 0))
        return Location() if inst.kind.name == "SampleComputeLocation" else None

    def _value_of(self, inst: Instruction, decisions: Any) -> Any:
        decision = decisions[inst]
        return tuple(map(int, decision)) if isinstance(decision, Sequence) else int(decision)

    def _trace(self, values: Values) -> Trace:
        pairs = zip(self._positions, values, strict=True)
        decisions = {self._instructions[i]: value for i, value in pairs if value is not None}
        return Trace(self._instructions, decisions)
