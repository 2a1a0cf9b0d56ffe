"""One task's design spaces as a single set of points."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule, Trace

from .axes import Values, single_moves
from .sketch import Sketch


class Point(NamedTuple):
    sketch: int
    values: Values


class Space:
    """One task's design spaces as a single set of points."""

    def __init__(self, context: ms.TuneContext, design_spaces: Sequence[Schedule]) -> None:
        self._mod = context.mod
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
        if schedule is None:
            return None
        return Point(point.sketch, sketch.read(schedule.trace)), schedule

    def neighbours(self, point: Point, stride: int) -> Iterator[Point]:
        """Those that differ in one decision, or that have the same ones in another design space."""
        sketch, values = point
        yield from (Point(sketch, moved) for moved in self._moves(point, stride))
        if stride == 1:
            yield from (Point(other, values) for other in self._alike(sketch) if other != sketch)

    def _moves(self, point: Point, stride: int) -> Iterable[Values]:
        return single_moves(self._sketches[point.sketch].axes, point.values, stride)

    def _alike(self, sketch: int) -> Iterable[int]:
        axes = self._sketches[sketch].axes
        return [index for index, other in enumerate(self._sketches) if other.axes == axes]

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
