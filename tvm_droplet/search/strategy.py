"""The search as a MetaSchedule strategy."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate, SearchStrategy, TuneContext
from tvm.s_tir.meta_schedule.cost_model import CostModel
from tvm.s_tir.meta_schedule.database import Database, MemoryDatabase
from tvm.s_tir.meta_schedule.runner import RunnerResult
from tvm.s_tir.meta_schedule.search_strategy import PySearchStrategy
from tvm.tirx import PrimFunc

from ..schedules.loop_nest import untunable_loop
from .batch import Batch
from .embedded import EmbeddedStrategy, SurrogateModel, detached_context, small_evolution
from .exploration import Exploration
from .history import History, samples_of
from .policy import SearchPolicy
from .space import Space

logger = logging.getLogger(__name__)

# A strategy is not told its share of a budget that many tasks draw on, so the default threshold
# has a cap that a small share crosses too.
_DEFAULT_FRACTION, _DEFAULT_CAP = 0.25, 24
_SMALLEST_EVOLUTION_BATCH = 8


@dataclass
class SearchHooks:
    """What `tune()` shares with a strategy and its clones, beyond MetaSchedule's interface."""

    batch_size: Callable[[], int] | None = None  # replaces `num_trials_per_iter`
    on_batch: Callable[[Batch], None] | None = None
    finishing: bool = False  # whether the builder takes the steps of `compiler.finishing`


@dataclass
class _Run:
    """From `pre_tuning` to `post_tuning`."""

    context: TuneContext
    max_trials: int
    batch_size: int
    design_spaces: list[Schedule]
    database: Database | None
    cost_model: CostModel | None
    trials: int = 0
    policy: SearchPolicy | None = None
    batch: Batch | None = None


@derived_object
class DropletSearch(PySearchStrategy):
    """Explore with evolution, then finish with Droplet coordinate descent.

    The published method is ``DropletSearch(explore_trials=300, descent_trials=100,
    explorer="evolutionary")``.

    Parameters
    ----------
    explore_trials : int, optional
        K, the trials of a task before its descent starts. Stored records count towards it. By
        default a quarter of the task's budget, at most 24, rounded up to whole batches.
    explore_fraction : float, optional
        K as a share of the task's budget, in place of `explore_trials`.
    descent_trials : int, optional
        N. The task then ends at a local optimum, or after this many trials of descent. By
        default the search restarts, or explores again, until the budget is spent.
    pvalue : float
        The level of the t-test that a move must pass.
    explorer : SearchStrategy or str, optional
        The strategy that explores, with the run's cost model. By default, starts fitted to the
        target and then a small `EvolutionarySearch`, with a model of the strategy's own.
    """

    def __init__(
        self,
        *,
        explore_trials: int | None = None,
        explore_fraction: float | None = None,
        descent_trials: int | None = None,
        pvalue: float = 0.05,
        explorer: SearchStrategy | str | None = None,
    ) -> None:
        for name, count in ("explore_trials", explore_trials), ("descent_trials", descent_trials):
            if count is not None and not (_is_number(count, Integral) and count >= 0):
                raise ValueError(f"{name} must be a whole number of at least 0, not {count!r}")
        if explore_fraction is not None:
            if explore_trials is not None:
                raise ValueError("give explore_trials or explore_fraction, not both")
            if not (_is_number(explore_fraction, Real) and 0 <= explore_fraction <= 1):
                raise ValueError(f"explore_fraction must be from 0 to 1, not {explore_fraction!r}")
        if not (_is_number(pvalue, Real) and 0 < pvalue < 1):
            raise ValueError(f"pvalue must be between 0 and 1, not {pvalue!r}")
        if isinstance(explorer, str):
            explorer = SearchStrategy.create(explorer)
        if explorer is not None and not isinstance(explorer, SearchStrategy):
            raise TypeError(f"explorer must be a search strategy or its name, not {explorer!r}")
        self._explore_trials, self._explore_fraction = explore_trials, explore_fraction
        self._descent_trials, self._pvalue, self._explorer = descent_trials, pvalue, explorer
        self.hooks = SearchHooks()
        self._context: TuneContext | None = None
        self._run: _Run | None = None

    def _initialize_with_tune_context(self, context: TuneContext) -> None:
        if context.mod is None or context.space_generator is None:
            raise ValueError("DropletSearch needs a TuneContext with a mod and a space_generator")
        require_tunable(context)
        self._context = detached_context(context)
        self._run = None

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[Schedule],
        database: Database | None = None,
        cost_model: CostModel | None = None,
    ) -> None:
        if self._context is None:
            raise ValueError("DropletSearch is not initialized: pass it to a TuneContext first")
        budget = max_trials, num_trials_per_iter
        self._run = _Run(self._context, *budget, list(design_spaces), database, cost_model)

    def generate_measure_candidates(self) -> list[MeasureCandidate] | None:
        run = self._running()
        size = self.hooks.batch_size() if self.hooks.batch_size else run.batch_size
        size = min(size, run.max_trials - run.trials)
        if size <= 0 or not run.design_spaces:
            return None
        # Not in `pre_tuning`, since this task may never run.
        policy = run.policy = run.policy or self._plan(run)
        is_exact = self._explore_trials is not None or self._explore_fraction is not None
        if is_exact and policy.explore_trials > 0:
            size = min(size, policy.explore_trials)
        run.batch = policy.propose(size)
        if self.hooks.on_batch:
            self.hooks.on_batch(run.batch)
        run.trials += len(run.batch.proposals)
        if not run.trials and run.batch.invalid and not run.batch.repeated:
            logger.warning("%s has no valid schedule: all were rejected", run.context.task_name)
        return [proposal.candidate for proposal in run.batch.proposals] or None

    def notify_runner_results(
        self, measure_candidates: list[MeasureCandidate], results: list[RunnerResult]
    ) -> None:
        run = self._running()
        if not (run.batch and run.policy) or len(results) != len(run.batch.proposals):
            raise ValueError("the results do not match the last batch of candidates")
        proposals, run.batch = run.batch.proposals, None
        timings = [None if r.error_msg else samples_of(r.run_secs) for r in results]
        run.policy.tell(proposals, timings)
        by_point = {p.point: result for p, result in zip(proposals, results, strict=True)}
        run.policy.exploration.explorer.tell(by_point)

    def post_tuning(self) -> None:
        run, self._run = self._running(), None
        if run.policy:
            run.policy.exploration.explorer.close()

    def clone(self) -> SearchStrategy:
        twin = DropletSearch(
            explore_trials=self._explore_trials,
            explore_fraction=self._explore_fraction,
            descent_trials=self._descent_trials,
            pvalue=self._pvalue,
            explorer=self._explorer,
        )
        twin.hooks = self.hooks
        if self._context is not None:
            twin._initialize_with_tune_context(self._context)
        return twin

    def _running(self) -> _Run:
        if self._run is None:
            raise ValueError("call pre_tuning first")
        return self._run

    def _threshold(self, max_trials: int) -> int:
        if self._explore_trials is not None:
            return int(self._explore_trials)
        if self._explore_fraction is not None:
            return math.ceil(round(self._explore_fraction * max_trials, 6))
        return min(math.ceil(_DEFAULT_FRACTION * max_trials), _DEFAULT_CAP)

    def _plan(self, run: _Run) -> SearchPolicy:
        context = run.context
        rng = np.random.default_rng(int(context.rand_state))
        database = MemoryDatabase() if run.database is None else run.database
        workload = database.commit_workload(context.mod)
        own = [r for r in database.get_all_tuning_records() if r.workload.same_as(workload)]
        space = Space(context, run.design_spaces, finishing=self.hooks.finishing)
        history = History(space, own)
        surrogate = SurrogateModel(space, history)
        if self._explorer is None:
            size = max(run.batch_size // 4, _SMALLEST_EVOLUTION_BATCH)
            explorer, model = small_evolution(size), surrogate
        else:
            size, explorer = run.batch_size, self._explorer.clone()
            model = surrogate if run.cost_model is None else run.cost_model
        embedded = EmbeddedStrategy(explorer, context, size, run.design_spaces, database, model)
        exploration = Exploration(space, history, rng, embedded, self._explorer is not None)
        k = max(self._threshold(run.max_trials) - history.stored, history.best is None)
        return SearchPolicy(space, history, exploration, rng, k, self._descent_trials, self._pvalue)


def require_tunable(context: TuneContext) -> None:
    """MetaSchedule's rules and its runner would crash on such a kernel."""
    for func in context.mod.functions.values() if context.mod else ():
        if isinstance(func, PrimFunc) and (fault := untunable_loop(func)):
            raise ValueError(f"cannot tune {context.task_name}: {fault}")


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
