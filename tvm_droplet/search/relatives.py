"""One task's part in what all tasks learn: where its relatives ended, and which moves paid."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from ..experience.belief import Belief
from ..experience.experience import Experience
from ..experience.likeness import Likeness
from ..experience.starts import plans_of_relatives
from .core.space import Point
from .nests import NestSubspace
from .plans.subspace import PlanSubspace
from .refitting import like_theirs
from .space import Space
from .templates import TemplateSubspace

_TRIAL_ERROR = 0.03  # of one trial's gain
_LEAST_GAIN = 0.01
_SEEDS = 2


class Relatives:
    def __init__(self, space: Space, likeness: Likeness, experience: Experience) -> None:
        self._space, self._likeness, self._experience = space, likeness, experience
        self._best_secs: dict[bool, float] = {}  # by whether it is of the package's own sketch
        self._speedups: dict[str, float] = {}  # by the kind of move

    def seeds(self) -> list[Point]:
        """The best schedules of the nearest kernels, at this one's sizes."""
        return list(dict.fromkeys([*self._own_seeds(), *self._stock_seeds()]))

    def winners_first(self, centre: Point, points: Sequence[Point]) -> list[Point]:
        """The moves that have paid in similar tasks, and then the others in their order."""
        expected = self._experience.expectations(self._likeness, of_others=True)
        beliefs = {point: expected.get(self._space.kind_of(centre, point)) for point in points}
        gains = {point: x.gain for point, x in beliefs.items() if x and x.gain > _LEAST_GAIN}
        return sorted(points, key=lambda point: -gains.get(point, 0.0))

    def note_move(self, centre: Point, point: Point, speedup: float) -> None:
        """Of many moves of one kind the best counts, for that is what trying the kind brings."""
        kind = self._space.kind_of(centre, point)
        self._speedups[kind] = max(speedup, self._speedups.get(kind, speedup))
        lesson = Belief(math.log(self._speedups[kind]), _TRIAL_ERROR)
        self._experience.of(self._likeness).learn(kind, lesson)

    def note_trial(self, point: Point, samples: Sequence[float]) -> None:
        is_own, secs = point.sketch == self._space.own_sketch, statistics.fmean(samples)
        if secs >= self._best_secs.get(is_own, math.inf):
            return
        self._best_secs[is_own] = secs
        known, subspace = self._experience.of(self._likeness), self._space.subspace(point.sketch)
        if isinstance(subspace, TemplateSubspace):
            known.settings = dict(subspace.settings(point.values))
        elif isinstance(subspace, NestSubspace):
            known.nest_plan = list(point.values)
        elif is_own:
            known.plan = list(point.values)
        elif point.sketch in self._space.design_sketches:
            known.decisions = point.sketch, list(point.values)

    def _own_seeds(self) -> Iterator[Point]:
        own = self._space.own_subspace()
        if isinstance(own, TemplateSubspace):
            yield Point(own.sketches[0], own.start(self._likeness, self._experience))
        elif isinstance(own, NestSubspace):
            relatives = self._experience.relatives(self._likeness)
            for stored in [known.nest_plan for known in relatives if known.nest_plan][:_SEEDS]:
                yield Point(own.sketches[0], own.like(stored))
        elif isinstance(own, PlanSubspace):
            for plan, _ in plans_of_relatives(self._likeness, self._experience):
                yield Point(own.sketches[0], own.like(plan))

    def _stock_seeds(self) -> Iterator[Point]:
        stock = [i for i in self._space.design_sketches if i != self._space.own_sketch]
        relatives = self._experience.relatives(self._likeness) if stock else []
        decisions = [known.decisions for known in relatives if known.decisions]
        for theirs, values in decisions[:_SEEDS]:
            sketch = theirs if theirs in stock else stock[0]
            yield Point(sketch, like_theirs(self._space.subspace(sketch), _with_tuples(values)))


def _with_tuples(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)
