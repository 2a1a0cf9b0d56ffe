"""What one task tries next."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from .batch import Batch
from .explorer import Explorer
from .history import History, Samples, mean_secs
from .significance import is_faster
from .space import Point, Space
from .surrogate import by_promise

_CENTRES, _MIXED, _MODELLED = 6, 5, 256  # of the fastest points
_PATIENCE = 2  # batches without a move, after which exploration gets half of each


@dataclass(eq=False)
class Policy:
    """It explores, and then descends: Droplet search (Canesche et al., ACM TACO 2024)."""

    space: Space
    history: History
    explorer: Explorer
    explore_trials: int  # still to go before the descent
    descent_trials: int | None  # with a number, one descent goes alone, and ends the search
    pvalue: float
    _centre: Point | None = field(default=None, init=False)
    _stalls: int = field(default=0, init=False)

    def propose(self, size: int) -> Batch:
        """An empty batch ends the search."""
        if self.explore_trials > 0:
            batch = Batch(min(size, self.explore_trials), self.space, self.history)
            self.explorer.fill(batch, batch.room)
            self.explore_trials -= len(batch.points) or self.explore_trials
            return batch if batch.points else self.propose(size)
        limit, timings = self.descent_trials, self.history.timings
        tried = sorted(timings, key=lambda point: mean_secs(timings[point]))
        batch = Batch(size if limit is None else min(size, limit), self.space, self.history)
        if ranked := list(filter(timings.get, tried)):
            self._move(ranked)
            if limit is None and self._stalls >= _PATIENCE:
                self.explorer.fill(batch, size // 2)
            self._descend(batch, tried[:_MODELLED], ranked)
        if limit is None or not ranked:
            self.explorer.fill(batch, batch.room)
        self.descent_trials = None if limit is None else limit - len(batch.points)
        return batch

    def tell(self, points: Sequence[Point], timings: Sequence[Samples]) -> None:
        self.history.timings.update(zip(points, timings, strict=True))

    def _move(self, ranked: list[Point]) -> None:
        timings, centre = self.history.timings, self._centre
        held = timings[centre] or () if centre else ()
        won = (x for x in ranked if not held or is_faster(timings[x] or (), held, self.pvalue))
        self._centre = next(won, centre)
        self._stalls = self._stalls + 1 if self._centre == centre else 0

    def _descend(self, batch: Batch, tried: list[Point], ranked: list[Point]) -> None:
        secs = [mean_secs(self.history.timings[point]) for point in tried]
        while batch.room and (steps := self._steps(ranked)):
            known, new = (list(map(self.space.features, points)) for points in (tried, steps))
            for index in by_promise(known, [secs[0] / each for each in secs], new):
                if batch.offer(steps[index]) and not batch.room:
                    break

    def _steps(self, ranked: list[Point]) -> list[Point]:
        """The untried points around the centre, and around the fastest points of other basins."""
        by_basin: dict[Hashable, list[Point]] = {}
        for centre in [self._centre or ranked[0], *(ranked if self.descent_trials is None else ())]:
            if len(by_basin) < _CENTRES and not by_basin.get(basin := self.space.basin(centre)):
                near = [*self.space.neighbours(centre, 1), *self.space.neighbours(centre, 2)]
                near += self.space.mixes(centre, ranked[:_MIXED])
                if fresh := [point for point in near if point not in self.history.claimed]:
                    by_basin[basin] = fresh
        return list(dict.fromkeys(point for points in by_basin.values() for point in points))
