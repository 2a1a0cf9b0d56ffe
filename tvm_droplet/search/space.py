"""One task's design spaces as a single set of points."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm.s_tir import Schedule, Trace

from .code_size import unrolled_size
from .core.axes import Values
from .core.sketch import Sketch, signature_of
from .starts.hardware import gpu_of, vector_unit_of
from .starts.tile_model import Family


class Point(NamedTuple):
    sketch: int
    values: Values


class Space:
    def __init__(
        self,
        mod: tvm.IRModule,
        target: tvm.target.Target | None,
        postprocs: Sequence[Any],
        design_spaces: Sequence[Schedule],
    ) -> None:
        self._mod = mod
        self._unit = vector_unit_of(target)
        self._hardware = self._unit or gpu_of(target)
        self._postprocs = list(postprocs)
        self._sketches: list[Sketch] = []
        self._by_signature: dict[str, int] = {}
        self._family_of: list[Family] = []
        self._locations: dict[Point, dict[int, tuple[int, ...]]] = {}
        for schedule in design_spaces:
            self._sketch_of(schedule.trace.simplified(remove_postproc=True))
        # A stored trace may add a sketch later, but only these are drawn from.
        self.design_sketches = range(len(self._sketches))

    def family(self, sketch: int) -> Family:
        return self._family_of[sketch]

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
        family = self.family(point.sketch)
        if point not in self._locations:
            self._locations[point] = self._sketches[point.sketch].valid_locations(point.values)
        for values in family.moves(point.values, stride, self._locations[point]):
            yield Point(point.sketch, values)
        if stride == 1:
            yield from (
                Point(other, point.values) for other in family.sketches if other != point.sketch
            )
            yield from (Point(point.sketch, values) for values in family.fit.reshapes(point.values))

    def settled(self, point: Point) -> Point:
        return Point(point.sketch, self.family(point.sketch).fit.settled(point.values))

    def avoidable_code(self, point: Point, schedule: Schedule) -> int:
        """The unrolled size of a CPU's schedule, if it has a twin that unrolls less."""
        if self._unit is None or not self.family(point.sketch).could_unroll_less(point.values):
            return 0
        return unrolled_size(schedule.mod, self._unit.bits // 32)

    def efficiency(self, point: Point) -> float:
        return self.family(point.sketch).fit.efficiency(point.values)

    def features(self, point: Point) -> list[float]:
        family = self.family(point.sketch)
        which = [0.4 * (point.sketch == other) for other in family.sketches]
        return which + family.features(point.values)

    def basin(self, point: Point) -> tuple[Any, ...]:
        return point.sketch, self.family(point.sketch).basin(point.values)

    def describe(self, old: Point, new: Point) -> str:
        switch = [f"design space: {old.sketch} to {new.sketch}"] * (old.sketch != new.sketch)
        return ", ".join(switch + self.family(old.sketch).describe(old.values, new.values))

    def _sketch_of(self, trace: Trace) -> int:
        signature = signature_of(trace)
        if signature not in self._by_signature:
            sketch = Sketch(self._mod, trace, on_cpu=self._unit is not None)
            family = Family(sketch.axes, sketch.roles, sketch.example, self._hardware)
            for other in self._family_of:
                if (other.axes, other.extents) == (family.axes, family.extents):
                    family = other
            family.sketches.append(len(self._sketches))
            self._by_signature[signature] = len(self._sketches)
            self._sketches.append(sketch)
            self._family_of.append(family)
        return self._by_signature[signature]
