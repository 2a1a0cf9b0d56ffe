"""One task's design spaces as a single set of points."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule, Trace

from .axes import Values, single_moves
from .hazards import Hazards
from .sketch import Sketch


class Point(NamedTuple):
    sketch: int
    values: Values


class Space:
    """One task's design spaces as a single set of points."""

    def __init__(self, context: ms.TuneContext, design_spaces: Sequence[Schedule]) -> None:
        self._mod, self.hazards = context.mod, Hazards(context.mod)
        self._postprocs = list(context.space_generator.postprocs or ())
        self._sketches: list[Any] = []  # a stored trace may add one later
        self._by_signature: dict[Hashable, int] = {}
        for schedule in design_spaces:
            self._sketch_of(schedule.trace.simplified(remove_postproc=True))

    def locate(self, trace: Trace) -> Point:
        sketch = self._sketch_of(trace)
        return Point(sketch, self._sketches[sketch].read(trace))

    def replay(self, point: Point, seed: int) -> tuple[Point, Schedule] | None:
        """The schedule, and the point that it really is: TVM repairs decisions silently."""
        sketch = self._sketches[point.sketch]
        schedule = sketch.replay(point.values, self._postprocs, seed)
        return (Point(point.sketch, sketch.read(schedule.trace)), schedule) if schedule else None

    def neighbours(self, point: Point, stride: int) -> Iterator[Point]:
        """Those that differ in one decision, or that have the same ones in another design space."""
        sketch, values = point
        axes = self._sketches[sketch].axes
        yield from (Point(sketch, moved) for moved in single_moves(axes, values, stride))
        for index, other in enumerate(self._sketches):
            if stride == 1 and index != sketch and other.axes == axes:
                yield Point(index, values)

    def _sketch_of(self, trace: Trace) -> int:
        signature = self._signature(trace)
        if signature not in self._by_signature:
            self._sketches.append(self._new_sketch(trace))
            self._by_signature[signature] = len(self._sketches) - 1
        return self._by_signature[signature]

    def _signature(self, trace: Trace) -> Hashable:
        return repr(trace.as_json(remove_postproc=True)[0])  # all but the decisions

    def _new_sketch(self, trace: Trace) -> Sketch:
        return Sketch(self._mod, trace)
