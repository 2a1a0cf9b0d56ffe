"""Another MetaSchedule strategy as a source of candidates."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tvm.s_tir import meta_schedule as ms

from .batch import Batch
from .space import Point

_FRUITLESS_ROUNDS = 3


@dataclass(eq=False)
class Explorer:
    """Hands out a running strategy's batches in portions, and reports each back whole."""

    strategy: ms.SearchStrategy
    context: ms.TuneContext  # the strategy may hold only a raw pointer to it
    cost_model: ms.CostModel
    finished: bool = False
    _waiting: deque[ms.MeasureCandidate] = field(default_factory=deque)
    _in_flight: dict[Point, ms.MeasureCandidate] = field(default_factory=dict)
    _measured: list[tuple[ms.MeasureCandidate, ms.runner.RunnerResult]] | None = None

    def fill(self, batch: Batch, count: int, offer: Callable[[ms.MeasureCandidate], bool]) -> int:
        """`offer` candidates until it has added `count` to the batch, and say how many it did."""
        added = rounds = 0
        while added < count:
            if self._waiting:
                if offer(candidate := self._waiting.popleft()):
                    self._in_flight[batch.points[-1]] = candidate
                    added += 1
            elif self._in_flight or self.finished:
                break
            else:
                rounds += 1
                self.finished = rounds > _FRUITLESS_ROUNDS or not self._next_round()
        return added

    def tell(self, results: Mapping[Point, ms.runner.RunnerResult]) -> None:
        if self._measured is not None:
            self._measured += [(c, results[point]) for point, c in self._in_flight.items()]
        self._in_flight = {}

    def close(self) -> None:
        self._report()
        self.strategy.post_tuning()

    def _next_round(self) -> bool:
        self._report()
        candidates = self.strategy.generate_measure_candidates()
        self._waiting.extend(candidates or ())
        self._measured = None if candidates is None else []
        return candidates is not None

    def _report(self) -> None:
        if self._measured is not None:  # a round is open
            candidates = [candidate for candidate, _ in self._measured]
            self.strategy.notify_runner_results(candidates, [r for _, r in self._measured])
        self._measured = None
