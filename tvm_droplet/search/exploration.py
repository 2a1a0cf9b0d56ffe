"""Where new starts come from: similar tasks, fitted tiles, evolution and chance."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .batch import Batch
from .delegate import Delegate
from .history import History
from .space import Point, Space
from .starts.tile_model import Family

_OPENING_TRIALS = 12  # evolution needs measured parents and a model to pick their offspring
_FITTED_POOL = 12  # fitted draws that the surrogate chooses each start from
_CHANCE_SHARE = 0.1  # for the kernels that the register model misjudges
# Draws without a new schedule after which the space counts as exhausted. On a GPU most draws are
# invalid, so those get more patience.
_MOST_REPEATED, _MOST_INVALID = 40, 200


class Exploration:
    """
    Parameters
    ----------
    leads
        Whether `delegate` explores alone for as long as it can, as a user's explorer does.
    """

    def __init__(
        self,
        space: Space,
        history: History,
        rng: np.random.Generator,
        delegate: Delegate,
        *,
        leads: bool,
        fit: bool,
        borrowed: Iterable[Point],
    ) -> None:
        self.exhausted = False
        self.delegate = delegate
        self._space = space
        self._history = history
        self._rng = rng
        self._leads = leads
        self._fit = fit
        self._borrowed = iter(borrowed)
        self._turn = int(rng.integers(len(space.design_sketches)))

    def fill(self, batch: Batch, count: int) -> int:
        """Add up to `count` candidates, and say how many."""
        goal = batch.room - count
        if self._leads:
            self.delegate.fill(batch, count, self._space, verbatim=True)
            if not self.delegate.finished:
                return count - (batch.room - goal)
        # Another task's winner is often a poor fit, so it never has a batch to itself.
        while batch.room > goal + count // 2 and (start := next(self._borrowed, None)):
            batch.offer(start)
        if self._history.best and len(self._history.timings) >= _OPENING_TRIALS:
            self.delegate.fill(batch, (batch.room - goal) // 2, self._space, verbatim=False)
        while batch.room > goal and not self.exhausted:
            self.exhausted = not self._draw(batch)
        return count - (batch.room - goal)

    def _draw(self, batch: Batch) -> bool:
        repeated, invalid = batch.repeated + _MOST_REPEATED, batch.invalid + _MOST_INVALID
        fit = self._fit and self._rng.random() > _CHANCE_SHARE
        while batch.repeated < repeated and batch.invalid < invalid:
            sketch = self._next_sketch()
            if batch.offer(self._fitted(sketch) if fit else self._random(sketch)):
                return True
            fit = fit and self._rng.random() < 0.7
        return False

    def _next_sketch(self) -> int:
        """Each in turn, but less often those of a family that looks or has proved slow."""
        sketches = self._space.design_sketches
        while True:
            self._turn += 1
            sketch = sketches[self._turn % len(sketches)]
            if self._rng.random() < max(self._standing(self._space.family(sketch)), 0.2) ** 2:
                return sketch

    def _standing(self, family: Family) -> float:
        speeds = [
            self._history.speed(p) for p in self._history.timings if p.sketch in family.sketches
        ]
        if len(speeds) >= 3:
            return max(speeds)
        rivals = [self._space.family(sketch).fit for sketch in self._space.design_sketches]
        best = max((fit.promise for fit in rivals if fit.is_modelled), default=1.0)
        return family.fit.promise / best if family.fit.is_modelled else 1.0

    def _fitted(self, sketch: int) -> Point:
        family = self._space.family(sketch)
        if not family.fit.is_modelled:
            return self._random(sketch)
        pool = [Point(sketch, family.fitted(self._rng)) for _ in range(_FITTED_POOL)]
        return (self._history.rank(pool, self._rng) or pool)[0]

    def _random(self, sketch: int) -> Point:
        return Point(sketch, (None,) * len(self._space.family(sketch).axes))
