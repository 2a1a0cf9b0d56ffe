"""Another MetaSchedule strategy as a source of candidates."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from tvm.s_tir import meta_schedule as ms

from .batch import Batch
from .space import Point

_FRUITLESS_ROUNDS = 3


@dataclass(eq=False)
class Explorer:
    """Hands out a running strategy's batches in portions, and reports each back whole."""

    strategy: ms.SearchStrategy
    finished: bool = False
    results: dict[Point, ms.runner.RunnerResult] = field(default_factory=dict)
    _waiting: deque[ms.MeasureCandidate] = field(default_factory=deque)
    _taken: dict[Point, ms.MeasureCandidate] = field(default_factory=dict)  # of the open round
    _is_open: bool = False

    def fill(self, batch: Batch, count: int) -> None:
        """Add up to `count` candidates."""
        goal, rounds = batch.room - count, 0
        while batch.room > goal:
            if self._waiting:
                if batch.offer_candidate(candidate := self._waiting.popleft()):
                    self._taken[batch.points[-1]] = candidate
            elif self.finished or self._taken.keys() - self.results.keys():
                break
            else:
                self.end_round()
                candidates, rounds = self.strategy.generate_measure_candidates(), rounds + 1
                self._waiting.extend(candidates or ())
                self._is_open = candidates is not None
                self.finished = not self._is_open or rounds > _FRUITLESS_ROUNDS

    def end_round(self) -> None:
        if self._is_open:
            done = {x: self.results[at] for at, x in self._taken.items() if at in self.results}
            self.strategy.notify_runner_results(list(done), list(done.values()))
        self._taken, self._is_open = {}, False
