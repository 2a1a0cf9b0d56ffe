"""One task's design spaces as a single set of points."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule, Trace

from .axes import Features, Values, inner_moves, single_moves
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
        """Those that differ in a decision or two, or have the same ones in another design space."""
        (sketch, values), axes = point, self._axes(point)
        yield from (Point(sketch, moved) for moved in single_moves(axes, values, stride))
        if stride == 1:
            yield from (Point(sketch, moved) for moved in inner_moves(axes, values))
            yield from (Point(i, values) for i, x in enumerate(self._sketches) if x.axes == axes)

    def mixes(self, centre: Point, others: Sequence[Point]) -> Iterator[Point]:
        """A batch may find several gains: the centre with one decision of another, or with two."""
        alike = [other.values for other in others if self._axes(other) == self._axes(centre)]
        changes = [x for values in alike for x in enumerate(values) if x[1] != centre.values[x[0]]]
        for pair in itertools.combinations_with_replacement(dict.fromkeys(changes), 2):
            yield Point(centre.sketch, tuple(dict([*enumerate(centre.values), *pair]).values()))

    def basin(self, point: Point) -> Hashable:
        """The innermost factors of its deepest tiles, which are those of the spatial loops."""
        tiles = [value for value in point.values if isinstance(value, tuple)]
        return len(point.values), *(x[-1] for x in tiles if len(x) == max(map(len, tiles)))

    def features(self, point: Point) -> Features:
        """Design spaces with the same axes share theirs, and so teach each other."""
        axes, features = self._axes(point), dict[Hashable, float]({point.sketch: 1.0})
        family = next(i for i, sketch in enumerate(self._sketches) if sketch.axes == axes)
        for index, (axis, value) in enumerate(zip(axes, point.values, strict=True)):
            features |= {(family, index, key): x for key, x in axis.features(value).items()}
        return features

    def _axes(self, point: Point) -> list[Any]:
        return self._sketches[point.sketch].axes

    def _sketch_of(self, trace: Trace) -> int:
        signature = repr(trace.as_json(remove_postproc=True)[0])  # all but the decisions
        if signature not in self._by_signature:
            self._by_signature[signature] = len(self._sketches)
            self._sketches.append(Sketch(self._mod, trace))
        return self._by_signature[signature]
