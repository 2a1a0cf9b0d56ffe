"""What one task tries next."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .batch import Batch, as_candidate
from .descent import Descent
from .explorer import Explorer
from .history import History, Samples
from .space import Point, Space

_STEP_TRIALS = 16  # the centre moves once in a batch, so large ones would leave it few steps


@dataclass(eq=False)
class Policy:
    """What one task tries next: it explores, descends, and at a local optimum explores again."""

    space: Space
    history: History
    explorer: Explorer
    rng: np.random.Generator
    explore_trials: int  # still to go before the descent
    descent_trials: int | None  # with a number, the search ends with the descent
    pvalue: float
    _descent: Descent[Point] | None = field(default=None, init=False)

    def propose(self, size: int) -> Batch:
        """An empty batch ends the search."""
        if self.explore_trials > 0:
            batch = self._new_batch(self._exploring(size))
            explored = self._explore(batch)
            self.explore_trials = self.explore_trials - explored if explored else 0
            return batch if explored or not self.history.best else self.propose(size)
        limit = self.descent_trials
        batch = self._new_batch(size if limit is None else min(size, limit))
        if self.history.best is None:
            self._explore(batch)
        elif batch.room:
            self._exploit(batch, self.history.best)
        if limit is not None:
            self.descent_trials = limit - len(batch.points)
        return batch

    def tell(self, points: Sequence[Point], timings: Sequence[Samples]) -> None:
        for point, samples in zip(points, timings, strict=True):
            self.history.add(point, samples)
        if self._descent:  # it also moves to a faster point that exploration has found
            self._descent.tell(dict(zip(points, timings, strict=True)))

    def _exploring(self, size: int) -> int:
        return min(size, self.explore_trials)

    def _new_batch(self, size: int) -> Batch:
        return Batch(size, self.space, self.history, self.rng)

    def _explore(self, batch: Batch) -> int:
        return self.explorer.fill(batch, batch.room, batch.offer_candidate)

    def _exploit(self, batch: Batch, best: Point) -> None:
        if self._descent is None:
            ranked = functools.partial(_ranked_neighbours, self.space, self.history, self.explorer)
            self._descent = Descent(best, self.history.timings[best] or (), ranked, self.pvalue)
        offer = functools.partial(batch.offer, centre=self._descent.centre)
        steps = self._descent.ask(min(batch.room, _STEP_TRIALS), offer)
        if not steps and self.descent_trials is None:
            self._explore(batch)


def _ranked_neighbours(
    space: Space, history: History, explorer: Explorer, centre: Point, stride: int
) -> list[Point]:
    """The valid and untried ones, in the order of the cost model's scores."""
    fresh = [p for p in dict.fromkeys(space.neighbours(centre, stride)) if p not in history.claimed]
    valid = {point: replayed[1] for point in fresh if (replayed := space.replay(point, 1))}
    candidates = [as_candidate(schedule) for schedule in valid.values()]
    scores = explorer.cost_model.predict(explorer.context, candidates) if valid else ()
    return sorted(valid, key=dict(zip(valid, scores, strict=True)).__getitem__, reverse=True)
