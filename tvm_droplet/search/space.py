"""One task's design spaces as a single set of points."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm.s_tir import Schedule, Trace
from tvm.s_tir.meta_schedule import TuneContext

from ..schedules.registers import vector_unit_of
from .code_size import unrolled_size
from .core.axes import Values
from .core.sketch import signature_of
from .starts.cpu import CpuSubspace
from .starts.gpu import GpuSubspace
from .starts.thread_tile import gpu_of
from .subspace import Subspace
from .tiled_sketch import TiledSketch


class Point(NamedTuple):
    sketch: int
    values: Values


class Space:
    def __init__(self, context: TuneContext, design_spaces: Sequence[Schedule]) -> None:
        self._mod = context.mod
        self._unit, self._gpu = vector_unit_of(context.target), gpu_of(context.target)
        self._postprocs = list(context.space_generator.postprocs or ())
        self._sketches: list[TiledSketch] = []
        self._by_signature: dict[Hashable, int] = {}
        self._subspaces: list[Subspace] = []  # by sketch
        self._locations: dict[Point, dict[int, tuple[int, ...]]] = {}
        for schedule in design_spaces:
            self._sketch_of(schedule.trace.simplified(remove_postproc=True))
        # A stored trace may add a sketch later, but only these are drawn from.
        self.design_sketches = range(len(self._sketches))

    def subspace(self, sketch: int) -> Subspace:
        return self._subspaces[sketch]

    def locate(self, trace: Trace) -> Point:
        sketch = self._sketch_of(trace)
        return Point(sketch, self._sketches[sketch].read(trace))

    def replay(self, point: Point, seed: int) -> tuple[Point, Schedule] | None:
        """The schedule, and the point that it really is: TVM repairs decisions silently."""
        sketch = self._sketches[point.sketch]
        schedule = sketch.replay(point.values, self._postprocs, seed)
        if schedule is None:
            return None
        return Point(point.sketch, sketch.read(schedule.trace)), schedule

    def neighbours(self, point: Point, stride: int) -> Iterator[Point]:
        (sketch, values), subspace = point, self.subspace(point.sketch)
        if point not in self._locations:
            self._locations[point] = self._sketches[sketch].valid_locations(values)
        for moved in subspace.moves(values, stride, self._locations[point]):
            yield Point(sketch, moved)
        if stride == 1:
            yield from (Point(other, values) for other in subspace.sketches if other != sketch)
            yield from (Point(sketch, moved) for moved in subspace.paired_moves(values))

    def settled(self, point: Point) -> Point:
        return Point(point.sketch, self.subspace(point.sketch).settled(point.values))

    def avoidable_code(self, point: Point, schedule: Schedule) -> int:
        """The unrolled size of a CPU's schedule, if it has a twin that unrolls less."""
        if self._unit is None or not self.subspace(point.sketch).could_unroll_less(point.values):
            return 0
        return unrolled_size(schedule.mod, self._unit.lanes())

    def efficiency(self, point: Point) -> float:
        return self.subspace(point.sketch).efficiency(point.values)

    def features(self, point: Point) -> list[float]:
        subspace = self.subspace(point.sketch)
        which = [0.4 * (point.sketch == other) for other in subspace.sketches]
        return [*which, *subspace.features(point.values), 3 * self.efficiency(point)]

    def basin(self, point: Point) -> tuple[Any, ...]:
        return point.sketch, self.subspace(point.sketch).basin(point.values)

    def describe(self, old: Point, new: Point) -> str:
        switch = [f"design space: {old.sketch} to {new.sketch}"] * (old.sketch != new.sketch)
        changes = zip(self.subspace(old.sketch).axes, old.values, new.values, strict=True)
        return ", ".join(switch + [axis.describe(a, b) for axis, a, b in changes if a != b])

    def _sketch_of(self, trace: Trace) -> int:
        signature = signature_of(trace)
        if signature not in self._by_signature:
            sketch = TiledSketch(self._mod, trace, on_cpu=self._unit is not None)
            subspace = Subspace(sketch.axes, sketch.example)
            if self._unit:
                subspace = CpuSubspace(sketch, self._unit)
            elif self._gpu:
                subspace = GpuSubspace(sketch, self._gpu)
            for other in self._subspaces:
                if (other.axes, other.extents) == (subspace.axes, subspace.extents):
                    subspace = other
            subspace.sketches.append(len(self._sketches))
            self._by_signature[signature] = len(self._sketches)
            self._sketches.append(sketch)
            self._subspaces.append(subspace)
        return self._by_signature[signature]
