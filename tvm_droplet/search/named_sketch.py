"""The core's sketch, with names for its axes, valid compute locations and the number of jobs."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tvm
from tvm.s_tir import Schedule, Trace
from tvm.s_tir.schedule import Instruction

from .axes import NamedChoice, NamedLocation, NamedTile, Parallelism
from .core.axes import INLINE, ROOT, Choice, Factors, Location, Tile, Values
from .core.sketch import Sketch

_PARALLEL = "meta_schedule.parallel"

Inputs = Sequence[object]  # of an instruction
Decisions = Mapping[Instruction, object]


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


class NamedSketch(Sketch):
    """A categorical that feeds a split is called `split_name`."""

    def __init__(self, mod: tvm.IRModule, trace: Trace, split_name: str) -> None:
        super().__init__(mod, trace)
        self._split_name = split_name
        self.tiled_loops: dict[
            int, tvm.tirx.For
        ] = {}  # by axis, as they were just before their tiling
        self.example = self.read(self._inspect(trace.decisions, self._name_axis).trace)

    def valid_locations(self, values: Values) -> dict[int, tuple[int, ...]]:
        """Where each movable block may go, given the tiles in `values`."""
        found: dict[int, tuple[int, ...]] = {}

        def note(index: int, schedule: Schedule, inst: Instruction, inputs: Inputs) -> None:
            if isinstance(self.axes[index], Location):
                consumers = schedule.get_consumers(inputs[0])
                loops = schedule.get_loops(consumers[0]) if consumers else []
                extents = [getattr(schedule.get(loop).extent, "value", 0) for loop in loops]
                found[index] = (INLINE, ROOT, *(i for i, n in enumerate(extents) if n != 1))

        if any(isinstance(axis, Location) for axis in self.axes):
            trace = self._trace(values)
            self._inspect(trace.decisions, note)
        return found

    def _axis_of(self, inst: Instruction) -> Any:
        if inst.kind.name == "Annotate" and inst.attrs[0] == _PARALLEL:
            return Parallelism() if isinstance(inst.inputs[1], int | tvm.tirx.IntImm) else None
        return super()._axis_of(inst)

    def _value_of(self, inst: Instruction, decisions: Decisions) -> Any:
        return super()._value_of(inst, decisions) if inst in decisions else int(inst.inputs[1])

    def _trace(self, values: Values) -> Trace:
        """The number of jobs is no decision, but a literal in an instruction."""
        instructions, decided = list(self._instructions), list(values[: len(self._positions)])
        for index, position in enumerate(self._positions):
            if isinstance(self.axes[index], Parallelism) and values[index] is not None:
                inst, decided[index] = instructions[position], None
                inputs = [inst.inputs[0], tvm.tirx.IntImm("int32", values[index])]
                instructions[position] = Instruction(inst.kind, inputs, inst.attrs, inst.outputs)
        return Trace(instructions, super()._trace(tuple(decided)).decisions)

    def _inspect(self, decisions: Decisions, visit: Callable[..., None]) -> Schedule:
        """Replay, and call `visit` just before each axis's instruction is applied."""
        schedule = Schedule(self._mod, seed=1, error_render_level="none")
        positions = itertools.count()
        indices = {position: index for index, position in enumerate(self._positions)}

        def provide(inst: Instruction, inputs: Inputs, _attrs: object, decision: object) -> object:
            index = indices.get(next(positions))
            if index is not None:
                visit(index, schedule, inst, inputs)
            return decision

        Trace(self._instructions, decisions).apply_to_schedule(schedule, True, provide)
        return schedule

    def _name_axis(self, index: int, schedule: Schedule, inst: Instruction, inputs: Inputs) -> None:
        axis = self.axes[index]
        if isinstance(axis, Tile):
            loop = self.tiled_loops[index] = schedule.get(inputs[0])
            self.axes[index] = NamedTile(**vars(axis), name=str(loop.loop_var.name))
        elif isinstance(axis, Choice):
            options = tuple(map(int, inst.attrs[0]))
            self.axes[index] = NamedChoice(axis.possible, self._use_of(inst), options)
        elif isinstance(axis, Location):
            self.axes[index] = NamedLocation(str(schedule.get(inputs[0]).name_hint))

    def _use_of(self, sampling: Instruction) -> str:
        """Name a categorical after what it feeds."""
        for inst in self._instructions:
            if inst.kind.name == "Annotate" and sampling.outputs[0].same_as(inst.inputs[1]):
                key = str(inst.attrs[0]).rpartition(".")[2]
                return "unroll" if key.startswith("unroll") else key.replace("_", " ")
            if inst.kind.name == "Split" and any(map(sampling.outputs[0].same_as, inst.inputs)):
                return self._split_name
        return "choice"
