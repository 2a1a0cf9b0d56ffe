"""A design space as coordinates: from a trace to its values, and from values to a schedule."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm.s_tir import Schedule, Trace
from tvm.s_tir.schedule import Instruction

from ...schedules.registers import LoopRole, is_power_of_two, vector_axes
from ..starts.loop_roles import role_of
from ..vector_split import MARK, split_odd_vectors
from .axes import INLINE, ROOT, Axis, Choice, Location, Parallelism, Tile, Values, WholeVectors

_PARALLEL = "meta_schedule.parallel"
_FREE_PARTS = re.compile(rf', decision=.*|probs=\[.*?\]|(?<={_PARALLEL}", ann_val=)-?\d+')


def signature_of(trace: Trace) -> str:
    """What the traces of one design space have in common."""
    return _FREE_PARTS.sub("", "\n".join(trace.as_python(remove_postproc=True)))


class Sketch:
    """The instructions of `trace` before postprocessing, with its decisions as axes.

    Every replay makes new instruction objects, so axes are addressed by position.
    """

    def __init__(self, mod: tvm.IRModule, trace: Trace, on_cpu: bool) -> None:
        self._mod, self._on_cpu = mod, on_cpu
        self._instructions = list(
            itertools.takewhile(lambda inst: inst.kind.name != "EnterPostproc", trace.insts)
        )
        self._positions = [i for i, inst in enumerate(self._instructions) if _is_axis(inst)]
        self.axes: list[Axis] = []
        self.roles: dict[int, LoopRole] = {}
        self._vector_axes: list[int] = []
        replayed = self._inspect(trace.decisions, self._add_axis).trace
        if on_cpu:
            decided = self.read(replayed)
            extents = {index: math.prod(decided[index]) for index in self.roles}
            self._vector_axes = list(vector_axes(self.roles, extents).values())
        if self._vector_axes:
            self.axes.append(WholeVectors())  # the last axis, and the only one without a position
        self.example = self.read(replayed)

    def read(self, trace: Trace) -> Values:
        instructions, decisions = trace.insts, trace.decisions
        values: list[Any] = []
        for position, axis in zip(self._positions, self.axes, strict=False):
            inst = instructions[position]
            if isinstance(axis, Parallelism):
                values.append(int(inst.inputs[1]))
            elif isinstance(axis, Tile):
                values.append(tuple(int(factor) for factor in decisions[inst]))
            else:
                values.append(int(decisions[inst]))
        if self._vector_axes:
            later = instructions[len(self._instructions) :]
            values.append(self._is_odd(values) and all(inst.kind.name != MARK for inst in later))
        return tuple(values)

    def replay(self, values: Values, postprocs: Sequence[Any], seed: int) -> Schedule | None:
        """The postprocessed schedule, if it is valid. A value of `None` is sampled."""
        schedule = Schedule(self._mod, seed=seed, error_render_level="none")
        try:
            self._trace(values).apply_to_schedule(schedule, remove_postproc=True)
            schedule.enter_postproc()
            if not all(postproc.apply(schedule) for postproc in postprocs):
                return None
            if self._vector_axes and not (values[-1] and self._is_odd(values)):
                split_odd_vectors(schedule)
            return schedule
        except (RuntimeError, ValueError, TypeError, IndexError):  # how TVM refuses a schedule
            return None

    def valid_locations(self, values: Values) -> dict[int, tuple[int, ...]]:
        """Where each movable block may go, given the tiles in `values`."""
        found: dict[int, tuple[int, ...]] = {}

        def note(index: int, schedule: Schedule, inst: Instruction, inputs: Any) -> None:
            if isinstance(self.axes[index], Location):
                consumers = schedule.get_consumers(inputs[0])
                loops = schedule.get_loops(consumers[0]) if consumers else []
                extents = [getattr(schedule.get(loop).extent, "value", 0) for loop in loops]
                found[index] = (INLINE, ROOT, *(i for i, n in enumerate(extents) if n != 1))

        if any(isinstance(axis, Location) for axis in self.axes):
            trace = self._trace(values)
            self._inspect(trace.decisions, note)
        return found

    def _is_odd(self, values: Sequence[Any]) -> bool:
        return not all(is_power_of_two(values[index][-1]) for index in self._vector_axes)

    def _trace(self, values: Values) -> Trace:
        instructions, decisions = list(self._instructions), {}
        for position, axis, value in zip(self._positions, self.axes, values, strict=False):
            inst = instructions[position]
            if value is None:
                continue
            if isinstance(axis, Parallelism):
                inputs = [inst.inputs[0], tvm.tirx.IntImm("int32", value)]
                instructions[position] = Instruction(inst.kind, inputs, inst.attrs, inst.outputs)
            else:
                decisions[inst] = value
        return Trace(instructions, decisions)

    def _inspect(self, decisions: Any, visit: Callable[..., None]) -> Schedule:
        """Replay, and call `visit` just before each axis's instruction is applied."""
        schedule = Schedule(self._mod, seed=1, error_render_level="none")
        positions = itertools.count()
        indices = {position: index for index, position in enumerate(self._positions)}

        def provide(inst: Instruction, inputs: Any, _attrs: Any, decision: Any) -> Any:
            index = indices.get(next(positions))
            if index is not None:
                visit(index, schedule, inst, inputs)
            return decision

        Trace(self._instructions, decisions).apply_to_schedule(schedule, True, provide)
        return schedule

    def _add_axis(self, index: int, schedule: Schedule, inst: Instruction, inputs: Any) -> None:
        kind = inst.kind.name
        if kind == "Annotate":
            self.axes.append(Parallelism())
        elif kind == "SampleComputeLocation":
            self.axes.append(Location(str(schedule.get(inputs[0]).name_hint)))
        elif kind == "SampleCategorical":
            options, weights = inst.attrs
            possible = tuple(i for i, weight in enumerate(weights) if float(weight) > 0)
            self.axes.append(Choice(self._use_of(inst), tuple(map(int, options)), possible))
        else:
            loop = schedule.get(inputs[0])
            name, (levels, *limits) = str(loop.loop_var.name), map(int, inst.attrs)
            if kind == "SamplePartitionedTile":
                self.axes.append(Tile(name, levels, partition=(limits[0], limits[1])))
            else:
                self.axes.append(Tile(name, levels, limits[0] if limits[0] > 0 else math.inf))
            if role := role_of(loop, self._mod):
                self.roles[index] = role

    def _use_of(self, sampling: Instruction) -> str:
        """Name a categorical after what it feeds."""
        for inst in self._instructions:
            if inst.kind.name == "Annotate" and sampling.outputs[0].same_as(inst.inputs[1]):
                key = str(inst.attrs[0]).rpartition(".")[2]
                return "unroll" if key.startswith("unroll") else key.replace("_", " ")
            if inst.kind.name == "Split" and any(map(sampling.outputs[0].same_as, inst.inputs)):
                return "vector width" if self._on_cpu else "threads"
        return "choice"


def _is_axis(inst: Instruction) -> bool:
    if inst.kind.name == "Annotate":
        return inst.attrs[0] == _PARALLEL and isinstance(inst.inputs[1], int | tvm.tirx.IntImm)
    return inst.kind.name in (
        "SamplePerfectTile",
        "SamplePartitionedTile",
        "SampleCategorical",
        "SampleComputeLocation",
    )
