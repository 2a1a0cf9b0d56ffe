"""The search as a MetaSchedule strategy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.search_strategy.search_strategy import PySearchStrategy
from tvm.s_tir.schedule import Schedule

from .batch import Batch
from .explorer import Explorer
from .hazards import Hazards
from .history import History, samples_of
from .policy import Policy
from .space import Space

# The descent learns between batches. But LocalBuilder starts its workers anew for each.
_SMALLEST_BATCH, _LARGEST_BATCH, _FEWEST_BATCHES = 4, 32, 3
_UNLIMITED = 1 << 30  # the explorer's budget, since the real one is ours to keep
# A logger that runs no Python code. TVM logs from a destructor, where Ctrl-C would abort.
_DISCARD = "".format


@dataclass
class Run:
    """The state from `pre_tuning` to `post_tuning`."""

    context: ms.TuneContext
    max_trials: int
    batch_size: int
    round_size: int  # the caller's batch size
    design_spaces: list[Schedule]
    database: ms.Database
    cost_model: ms.CostModel | None
    trials: int = 0
    policy: Any = None
    batch: Batch | None = None

    def records(self) -> list[ms.database.TuningRecord]:
        workload = self.database.commit_workload(self.context.mod)
        return [r for r in self.database.get_all_tuning_records() if r.workload.same_as(workload)]

    def embed(self, strategy: ms.SearchStrategy, batch_size: int, model: Any) -> Explorer:
        is_evolution = isinstance(strategy, ms.search_strategy.EvolutionarySearch)
        if is_evolution and (model is None or self.context.space_generator.mutator_probs is None):
            strategy = ms.search_strategy.ReplayTrace()  # evolution cannot run without those
        strategy._initialize_with_tune_context(self.context)  # noqa: SLF001
        strategy.pre_tuning(_UNLIMITED, batch_size, self.design_spaces, self.database, model)
        return Explorer(strategy)


@derived_object
class DropletSearch(PySearchStrategy):
    """Explore with evolution, then run Droplet coordinate descent from the best schedule.

    Parameters
    ----------
    explore_trials : Optional[int]
        The trials before the descent, stored records included. By default one batch.
    descent_trials : Optional[int]
        If given, the task ends after so many trials of a lone descent, or at its local optimum.
    pvalue : float
        The level of the t-test that a move must pass.
    explorer : Union[None, SearchStrategy, str]
        The strategy that explores. By default an EvolutionarySearch with a small population.
    """

    def __init__(
        self,
        *,
        explore_trials: int | None = None,
        descent_trials: int | None = None,
        pvalue: float = 0.05,
        explorer: ms.SearchStrategy | str | None = None,
    ) -> None:
        self._explore_trials, self._descent_trials = explore_trials, descent_trials
        self._pvalue, is_name = pvalue, isinstance(explorer, str)
        self._explorer: Any = ms.SearchStrategy.create(explorer) if is_name else explorer
        self._context: ms.TuneContext | None = None
        self._run: Run | None = None

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        if context.mod is None or context.space_generator is None:
            raise ValueError("DropletSearch needs a TuneContext with a mod and a space_generator")
        # A copy without the strategy: keeping the original would make a cycle through C++.
        self._context = _ffi_api.TuneContext(
            *(context.mod, context.target, context.space_generator, None, context.task_name),
            *(context.num_threads, context.rand_state, _DISCARD),
        )
        self._run = None

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[Schedule],
        database: ms.Database | None = None,
        cost_model: ms.CostModel | None = None,
    ) -> None:
        """Begin a run. The search is set up at its first batch, since a task may get none."""
        if self._context is None:
            raise ValueError("DropletSearch is not initialized: pass it to a TuneContext first")
        database = ms.database.MemoryDatabase() if database is None else database
        hazards = Hazards(self._context.mod)
        sound = [space for space in design_spaces if not hazards.unsound_steps(space.trace)]
        share = max(math.ceil(max_trials / _FEWEST_BATCHES), _SMALLEST_BATCH)
        sizes = max_trials, min(num_trials_per_iter, _LARGEST_BATCH, share), num_trials_per_iter
        self._run = Run(self._context, *sizes, sound, database, cost_model)

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        """The next batch, or None once the budget is spent or nothing is left to try."""
        run = self._running()
        size = min(run.batch_size, run.max_trials - run.trials)
        if size <= 0 or not run.design_spaces:
            return None
        run.policy = run.policy or self._new_policy(run)
        run.batch = run.policy.propose(size)
        run.trials += len(run.batch.points)
        return run.batch.candidates or None

    def notify_runner_results(
        self, measure_candidates: list[ms.MeasureCandidate], results: list[ms.runner.RunnerResult]
    ) -> None:
        run = self._running()
        if not (run.batch and run.policy) or len(results) != len(run.batch.points):
            raise ValueError("the results do not match the last batch of candidates")
        points, run.batch = run.batch.points, None
        run.policy.tell(points, [None if r.error_msg else samples_of(r.run_secs) for r in results])
        run.policy.explorer.results.update(zip(points, results, strict=True))

    def post_tuning(self) -> None:
        run, self._run = self._running(), None
        if run.policy:
            run.policy.explorer.end_round()
            run.policy.explorer.strategy.post_tuning()

    def clone(self) -> ms.SearchStrategy:
        trials = {"explore_trials": self._explore_trials, "descent_trials": self._descent_trials}
        return DropletSearch(**trials, pvalue=self._pvalue, explorer=self._explorer)

    def _running(self) -> Run:
        if self._run is None:
            raise ValueError("call pre_tuning first")
        return self._run

    def _new_policy(self, run: Run) -> Any:
        space = Space(run.context, run.design_spaces)
        history = History(space, run.records())
        if self._explorer is None:  # the stock one replays 2,500 traces for a round of any size
            small = ms.search_strategy.EvolutionarySearch(population_size=64, init_min_unmeasured=8)
            explorer = run.embed(small, run.batch_size, run.cost_model)
        else:
            explorer = run.embed(self._explorer.clone(), run.round_size, run.cost_model)
        k = run.batch_size if self._explore_trials is None else self._explore_trials
        first = max(k - len(history.timings), not history.timings)
        return Policy(space, history, explorer, first, self._descent_trials, self._pvalue)
