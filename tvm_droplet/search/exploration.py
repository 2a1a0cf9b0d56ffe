"""Where new starts come from: similar tasks, fitted tiles, evolution and chance."""

from dataclasses import dataclass

import numpy as np

from .batch import Batch
from .core.explorer import Explorer
from .core.space import Point
from .history import History
from .space import Space
from .subspace import Subspace

_OPENING_TRIALS = 12  # evolution needs measured parents and a model to pick their offspring
_FITTED_POOL, _OWN_POOL = 12, 2  # fitted draws from which each start is the best rated
_OWN_SHARE = 0.8  # of the first starts
_CHANCE_SHARE = 0.1  # for the kernels that the register model misjudges
# Draws without a new schedule after which the space counts as exhausted. On a GPU most draws are
# invalid, so those get more patience.
_MOST_REPEATED, _MOST_INVALID = 40, 200


@dataclass(eq=False)
class Exploration:
    space: Space
    history: History
    rng: np.random.Generator
    explorer: Explorer
    leads: bool  # whether `explorer` goes alone for as long as it can, as a user's does
    seeds: list[Point]  # where similar tasks have ended
    exhausted: bool = False

    def __post_init__(self) -> None:
        self._turn = int(self.rng.integers(len(self.space.design_sketches)))

    def fill(self, batch: Batch, count: int) -> int:
        """Add up to `count` candidates, and say how many."""
        goal = batch.room - count
        if self.leads:
            self.explorer.fill(batch, count)
            if not self.explorer.finished:
                return count - (batch.room - goal)
        while self.seeds and batch.room > goal:
            batch.offer_seed(self.seeds.pop(0))
        best = self.history.best  # MetaSchedule's mutators cannot change a plan
        has_parents = best and best.sketch != self.space.own_sketch
        if has_parents and len(self.history.timings) >= _OPENING_TRIALS:
            self.explorer.fill(batch, (batch.room - goal) // 2)
        while batch.room > goal and not self.exhausted:
            self.exhausted = not self._draw(batch)
        return count - (batch.room - goal)

    def _draw(self, batch: Batch) -> bool:
        repeated, invalid = batch.repeated + _MOST_REPEATED, batch.invalid + _MOST_INVALID
        fit = self.rng.random() > _CHANCE_SHARE
        while batch.repeated < repeated and batch.invalid < invalid:
            if batch.offer(self._start(self._next_sketch(), fit=fit)):
                return True
            fit = fit and self.rng.random() < 0.7
        return False

    def _next_sketch(self) -> int:
        """Each in turn, but less often those of a subspace that looks or has proved slow."""
        sketches, own = list(self.space.design_sketches), self.space.own_sketch
        if own is not None and own in sketches:
            sketches.remove(own)
            if not sketches or self.rng.random() < self._share_of_own():
                return own
        while True:
            self._turn += 1
            sketch = sketches[self._turn % len(sketches)]
            if self.rng.random() < max(self._standing(self.space.subspace(sketch)), 0.2) ** 2:
                return sketch

    def _share_of_own(self) -> float:
        """MetaSchedule's spaces get more of the starts as their best comes near our sketch's."""
        theirs = [
            self.history.speed(p) for p in self.history.timings if p.sketch != self.space.own_sketch
        ]
        return 1 - max(0.5 * max(theirs) ** 4, 0.05) if len(theirs) >= 2 else _OWN_SHARE

    def _standing(self, subspace: Subspace) -> float:
        speeds = [
            self.history.speed(p) for p in self.history.timings if p.sketch in subspace.sketches
        ]
        if len(speeds) >= 3:
            return max(speeds)
        rivals = [
            self.space.subspace(i) for i in self.space.design_sketches if i != self.space.own_sketch
        ]
        best = max((rival.best_efficiency() for rival in rivals if rival.modelled), default=1.0)
        return subspace.best_efficiency() / best if subspace.modelled else 1.0

    def _start(self, sketch: int, *, fit: bool) -> Point:
        subspace = self.space.subspace(sketch)
        if not (fit and subspace.modelled) and sketch != self.space.own_sketch:
            return Point(sketch, (None,) * len(subspace.axes))  # TVM draws the values
        pool = [
            Point(sketch, subspace.fitted(self.rng))
            for _ in range(_OWN_POOL if sketch == self.space.own_sketch else _FITTED_POOL)
        ]
        return (self.history.rank(pool) or pool)[0]
