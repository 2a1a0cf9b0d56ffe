"""The core's strategy, with this package's starts and moves."""

import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import (
    CostModel,
    Database,
    MeasureCandidate,
    SearchStrategy,
    TuneContext,
)
from tvm.tirx import PrimFunc

from ..experience.experience import Experience
from ..experience.starts import likeness_of
from ..loops.loop_nest import untunable_loop
from .batch import Batch
from .core import strategy as core
from .core.strategy import Run
from .evolution import EfficiencyModel, small_evolution
from .exploration import Exploration
from .history import History
from .policy import SearchPolicy
from .relatives import Relatives
from .sound_spaces import sound_spaces
from .space import Space

if TYPE_CHECKING:
    _CoreSearch = core.DropletSearch
else:
    _CoreSearch = core.DropletSearch._cls  # noqa: SLF001 (TVM's way to extend a decorated class)

logger = logging.getLogger(__name__)

_SMALLEST_EVOLUTION_BATCH = 8
# A strategy is not told its share of a budget that many tasks draw on, so the default has a cap
# that a small share crosses too.
_MOST_EXPLORE_TRIALS = 24
#: By database and target. MetaSchedule makes a strategy for each task, and they share nothing else.
_EXPERIENCES: weakref.WeakValueDictionary[tuple[int, str], Experience] = (
    weakref.WeakValueDictionary()
)


@dataclass
class SearchHooks:
    """What `tune()` shares with a strategy and its clones, beyond MetaSchedule's interface."""

    batch_size: Callable[[], int] | None = None  # replaces `num_trials_per_iter`
    on_batch: Callable[[Batch], None] | None = None
    finishing: bool = False  # whether the builder takes the steps of `compiler.finishing`
    experience: Experience | None = None  # by default, that of the tasks with the same database


@derived_object
class DropletSearch(_CoreSearch):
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
        if not (_is_number(pvalue, Real) and 0 < pvalue < 1):
            raise ValueError(f"pvalue must be between 0 and 1, not {pvalue!r}")
        if not isinstance(explorer, SearchStrategy | str | None):
            raise TypeError(f"explorer must be a search strategy or its name, not {explorer!r}")
        super().__init__(
            explore_trials=explore_trials,
            descent_trials=descent_trials,
            pvalue=pvalue,
            explorer=explorer,
        )
        if explore_fraction is not None:
            if explore_trials is not None:
                raise ValueError("give explore_trials or explore_fraction, not both")
            if not (_is_number(explore_fraction, Real) and 0 <= explore_fraction <= 1):
                raise ValueError(f"explore_fraction must be from 0 to 1, not {explore_fraction!r}")
        self._explore_fraction = explore_fraction
        self.hooks = SearchHooks()

    def _initialize_with_tune_context(self, context: TuneContext) -> None:
        require_tunable(context)
        super()._initialize_with_tune_context(context)

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[Schedule],
        database: Database | None = None,
        cost_model: CostModel | None = None,
    ) -> None:
        if self._context is not None:
            design_spaces = sound_spaces(self._context.mod, design_spaces)
        super().pre_tuning(max_trials, num_trials_per_iter, design_spaces, database, cost_model)
        key = hash(self._running().database), str(self._running().context.target)
        self._experience = self.hooks.experience or _EXPERIENCES.setdefault(key, Experience())

    def post_tuning(self) -> None:
        super().post_tuning()
        del self._experience  # with the database, whose place in memory another may take

    def generate_measure_candidates(self) -> list[MeasureCandidate] | None:
        run = self._running()
        if self.hooks.batch_size:
            run.batch_size = self.hooks.batch_size()
        former, candidates = run.batch, super().generate_measure_candidates()
        if isinstance(batch := run.batch, Batch) and batch is not former:
            if self.hooks.on_batch:
                self.hooks.on_batch(batch)
            if not run.trials and batch.invalid and not batch.repeated:
                logger.warning("%s has no valid schedule: all were rejected", run.context.task_name)
        return candidates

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

    def _threshold(self, max_trials: int) -> int:
        if self._explore_trials is not None:
            return int(self._explore_trials)
        if self._explore_fraction is None:
            return min(math.ceil(max_trials / 4), _MOST_EXPLORE_TRIALS)
        return math.ceil(round(self._explore_fraction * max_trials, 6))

    def _new_policy(self, run: Run) -> SearchPolicy:
        rng = np.random.default_rng(int(run.context.rand_state))
        space = Space(run.context, run.design_spaces, finishing=self.hooks.finishing)
        history = History(space, run.records())
        own_model = EfficiencyModel(space)
        if self._explorer is None:
            size = max(run.round_size // 4, _SMALLEST_EVOLUTION_BATCH)
            strategy, model = small_evolution(size), own_model
        else:
            size, strategy = run.round_size, self._explorer.clone()
            model = own_model if run.cost_model is None else run.cost_model
        explorer = run.embed(strategy, size, model)
        k = max(self._threshold(run.max_trials) - history.stored, history.best is None)
        funcs = [x for x in run.context.mod.functions.values() if isinstance(x, PrimFunc)]
        relatives = Relatives(space, likeness_of(funcs[0]), self._experience)
        is_as_published = self._explorer is not None or self._descent_trials is not None
        seeds = [] if is_as_published else relatives.seeds()
        return SearchPolicy(
            space,
            history,
            explorer,
            rng,
            explore_trials=k,
            descent_trials=self._descent_trials,
            pvalue=self._pvalue,
            exploration=Exploration(
                space, history, rng, explorer, self._explorer is not None, seeds
            ),
            relatives=relatives,
            is_exact=self._explore_trials is not None or self._explore_fraction is not None,
        )


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def require_tunable(context: TuneContext) -> None:
    """MetaSchedule's rules and its runner would crash on such a kernel."""
    for func in context.mod.functions.values() if context.mod else ():
        if isinstance(func, PrimFunc) and (fault := untunable_loop(func)):
            raise ValueError(f"cannot tune {context.task_name}: {fault}")
