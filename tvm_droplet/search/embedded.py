"""Another MetaSchedule strategy as a source of candidates."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate, SearchStrategy, TuneContext, _ffi_api
from tvm.s_tir.meta_schedule.cost_model import PyCostModel
from tvm.s_tir.meta_schedule.runner import RunnerResult
from tvm.s_tir.meta_schedule.search_strategy import EvolutionarySearch

from .batch import Batch
from .history import History
from .space import Point, Space

_UNLIMITED = 1 << 30  # the budget is ours to keep
_FRUITLESS_ROUNDS = 3
# A logger that runs no Python code. TVM logs from a destructor, where Ctrl-C would abort.
_DISCARD = "".format


def detached_context(context: TuneContext) -> TuneContext:
    """A copy without the strategy, which can keep it without making a cycle through C++.

    The FFI constructor also spares the Python one's import of every tensor intrinsic.
    """
    return _ffi_api.TuneContext(
        *(context.mod, context.target, context.space_generator, None, context.task_name),
        *(context.num_threads, context.rand_state, _DISCARD),
    )


def small_evolution(batch_size: int) -> SearchStrategy:
    """Evolution whose cost follows the batch: the stock one replays 2,500 traces for any."""
    return EvolutionarySearch(
        population_size=2 * batch_size,
        init_measured_ratio=0.75,
        init_min_unmeasured=1,
        genetic_num_iters=2,
        genetic_mutate_prob=1.0,
        genetic_max_fail_count=3,
    )


@derived_object
class SurrogateModel(PyCostModel):
    """The history's predictions as a cost model. It learns from the history, not from `update`."""

    def __init__(self, space: Space, history: History) -> None:
        self._space = space
        self._history = history

    def predict(self, context: TuneContext, candidates: list[MeasureCandidate]) -> np.ndarray:
        points = [self._space.settled(self._space.locate(c.sch.trace)) for c in candidates]
        # Parents are drawn in proportion to their score, so a power sharpens the selection.
        return np.maximum([self._history.predict(point) for point in points], 0.01) ** 4


class EmbeddedStrategy:
    """Hands out a strategy's batches in portions, and reports each back whole."""

    def __init__(
        self,
        strategy: SearchStrategy,
        context: TuneContext,
        batch_size: int,
        design_spaces: Sequence[Schedule],
        database: Any,
        cost_model: Any,
    ) -> None:
        self.finished = False
        self._strategy = strategy
        self._context = context  # the strategy may hold only a raw pointer to it
        self._waiting: deque[MeasureCandidate] = deque()
        self._in_flight: dict[Point, MeasureCandidate] = {}
        self._measured: list[tuple[MeasureCandidate, RunnerResult]] = []
        self._owes_report = False
        strategy._initialize_with_tune_context(context)  # noqa: SLF001 (part of the interface)
        strategy.pre_tuning(_UNLIMITED, batch_size, design_spaces, database, cost_model)

    def fill(self, batch: Batch, count: int, space: Space, *, verbatim: bool) -> int:
        """Add up to `count` candidates, and say how many.

        Unless `verbatim`, they get the postprocessing of our own, and must be quick to compile.
        """
        added = rounds = 0
        while added < count:
            if self._waiting:
                candidate = self._waiting.popleft()
                point = space.locate(candidate.sch.trace)
                if verbatim:
                    is_taken = batch.offer_schedule(point, candidate.sch)
                else:
                    is_taken = batch.offer(space.settled(point))
                if is_taken:
                    self._in_flight[batch.proposals[-1].point] = candidate
                    added += 1
            elif self._in_flight or self.finished:
                break
            else:
                rounds += 1
                self.finished = rounds > _FRUITLESS_ROUNDS or not self._next_round()
        return added

    def tell(self, results: Mapping[Point, RunnerResult]) -> None:
        self._measured += [(c, results[point]) for point, c in self._in_flight.items()]
        self._in_flight = {}
        if not self._waiting:
            self._report()

    def close(self) -> None:
        self._report()
        self._strategy.post_tuning()

    def _next_round(self) -> bool:
        self._report()
        candidates = self._strategy.generate_measure_candidates()
        self._waiting.extend(candidates or ())
        self._owes_report = candidates is not None
        return candidates is not None

    def _report(self) -> None:
        if self._owes_report:
            candidates = [candidate for candidate, _ in self._measured]
            self._strategy.notify_runner_results(candidates, [r for _, r in self._measured])
        self._measured, self._owes_report = [], False
