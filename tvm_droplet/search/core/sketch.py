"""A design space as coordinates: from a trace to its values, and from values to a schedule."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tvm
from tvm.s_tir import Schedule, Trace
from tvm.s_tir.schedule import Instruction

from .axes import INLINE, ROOT, Axis, Choice, Factors, Location, Parallelism, Tile, Values

_PARALLEL = "meta_schedule.parallel"
REFUSALS = RuntimeError, ValueError, TypeError, IndexError  # how TVM refuses a schedule


def signature_of(trace: Trace) -> Hashable:
    """What the traces of one design space have in common: all but decisions and their odds."""
    instructions, _decisions = trace.as_json(remove_postproc=True)
    steps = []
    for kind, inputs, attributes, _outputs in instructions:
        if kind == "SampleCategorical":
            attributes = attributes[:1]
        elif kind == "Annotate" and attributes[0] == _PARALLEL and not isinstance(inputs[1], str):
            inputs = inputs[:1]
        steps.append((kind, repr(inputs), repr(attributes)))
    return tuple(steps)


def tiles_of(trace: Trace) -> tuple[Factors, ...]:
    return tuple(tuple(tile) for tile in trace.decisions.values() if isinstance(tile, Sequence))


class Sketch:
    """The instructions of `trace` before postprocessing, with its decisions as axes.

    Every replay makes new instruction objects, so axes are addressed by position. A categorical
    that feeds a split is called `split_name`.
    """

    def __init__(self, mod: tvm.IRModule, trace: Trace, split_name: str = "split") -> None:
        self._mod, self._split_name = mod, split_name
        self._instructions = list(
            itertools.takewhile(lambda inst: inst.kind.name != "EnterPostproc", trace.insts)
        )
        self._positions = [i for i, inst in enumerate(self._instructions) if _is_axis(inst)]
        self.axes: list[Axis] = []
        self.tiled_loops: dict[int, Any] = {}  # by axis, as they were just before their tiling
        self.example = self.read(self._inspect(trace.decisions, self._add_axis).trace)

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
        return tuple(values)

    def replay(self, values: Values, postprocs: Sequence[Any], seed: int) -> Schedule | None:
        """The postprocessed schedule, if it is valid. A value of `None` is sampled."""
        schedule = Schedule(self._mod, seed=seed, error_render_level="none")
        try:
            self._trace(values).apply_to_schedule(schedule, remove_postproc=True)
            schedule.enter_postproc()
            if not all(postproc.apply(schedule) for postproc in postprocs):
                return None
            self._finish(schedule, values)
            return schedule
        except REFUSALS:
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

    def _finish(self, schedule: Schedule, values: Values) -> None:
        """Where a subclass applies the axes that it has added."""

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
            loop = self.tiled_loops[index] = schedule.get(inputs[0])
            name, (levels, *limits) = str(loop.loop_var.name), map(int, inst.attrs)
            if kind == "SamplePartitionedTile":
                self.axes.append(Tile(name, levels, partition=(limits[0], limits[1])))
            else:
                self.axes.append(Tile(name, levels, limits[0] if limits[0] > 0 else math.inf))

    def _use_of(self, sampling: Instruction) -> str:
        """Name a categorical after what it feeds."""
        for inst in self._instructions:
            if inst.kind.name == "Annotate" and sampling.outputs[0].same_as(inst.inputs[1]):
                key = str(inst.attrs[0]).rpartition(".")[2]
                return "unroll" if key.startswith("unroll") else key.replace("_", " ")
            if inst.kind.name == "Split" and any(map(sampling.outputs[0].same_as, inst.inputs)):
                return self._split_name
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
