"""The run of a model on this machine's CPU, where the whole model can be timed too."""

import logging
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..compiler.variants import schedule
from ..errors import writing_to
from ..measure.in_model import Setting
from ..program.linking import link_for_trials
from ..report.summary import ModelSummary
from ..scheduler.dynatune import DynaTune, SchedulerHooks
from ..scheduler.plateau import Plateau
from ..targets.linker import find_linker
from ..workdir.models import ModelRecord
from .model_descent import ModelDescent
from .result import Result
from .run import Run

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.007  # a kernel with so much of a call may have 1% once the others are tuned
_MOST_FOR_STEPS = 0.4  # of the time
_TRIALS_FOR_STEPS = 16  # for each task; a smaller budget of trials is meant to be over quickly
_PATIENCE = 40


@dataclass(eq=False)
class ModelRun(Run):
    keep_going: bool = False

    def finish(self) -> Result:
        self._descent: ModelDescent | None = None
        self._plateau, self._is_settled, self._has_tasks_tuned = Plateau(), False, False
        with writing_to("the temporary folder"):
            scratch = tempfile.TemporaryDirectory()
        with scratch as folder:
            self._runtime = Path(folder, "runtime.so")
            return super().finish()

    def _prepare(self, *, has_budget: bool) -> None:
        model, target = self.workload.model, self.machine.target
        if model and has_budget and schedule(model, None, target).program:
            record = self.directory.models.setdefault(self.workload.name, ModelRecord())
            self._descent = ModelDescent(model, target, self.directory, record)
            link_for_trials(find_linker(), self._runtime)
            self._runner.setting_of = self._setting_of
            self._follow(self._descent)

    def _spend(self, deadline: float) -> None:
        if (descent := self._descent) is None:
            return super()._spend(deadline)
        while time.monotonic() < (
            end := deadline - min(descent.closing_secs, self.budget.secs / 5)
        ):
            self._end, self._was_outbid = end, False
            if len(self._trials) < (self.budget.trials or math.inf):
                super()._spend(end)
            self._has_tasks_tuned |= not self._was_outbid
            if not self._step_bid(descent):
                self._is_settled = self._may_stop and time.monotonic() < end - descent.step_secs
                return None
            descent.step(has_tasks_tuned=self._has_tasks_tuned)
            self._follow(descent)

    def _scheduler(self, deadline: float) -> ms.TaskScheduler:
        if (descent := self._descent) is None:
            return super()._scheduler(deadline)
        scheduler = DynaTune(seed=self.seed, patience=_PATIENCE)
        scheduler.hooks = SchedulerHooks(
            *(self._sizer, deadline, self.directory.log_of),
            persist=not self._may_stop,
            flop_of=lambda mod: self._tasks[self.directory.line_of(mod)].flop,
            is_outbid=lambda bid: self._is_outbid(descent, bid),
            on_gain=lambda secs, saved: self._note_gain(secs, saved / descent.secs),
        )
        return scheduler

    def _verify(self) -> None:
        super()._verify()
        if self._descent:
            self._descent.measure()

    def _of_the_model(self) -> dict[str, Any]:
        record = self.directory.models.get(self.workload.name)
        if not (record and (timed := record.latencies)) or not (self._descent or self._tuned()):
            return super()._of_the_model()
        gain, steps = math.prod(step.gain for step in record.steps), len(record.steps)
        secs = timed.secs, timed.untuned_secs, timed.onnxruntime_secs
        model = ModelSummary(*secs, steps, gain, record.profile.sizes if record.profile else {})
        return {"model": model, "settled": self._is_settled}

    @property
    def _may_stop(self) -> bool:
        return not self.keep_going and self.budget.trials is None

    def _note_gain(self, secs: float, share: float) -> None:
        if self._has_tasks_tuned:
            self._plateau.record(secs, share)

    def _is_outbid(self, descent: ModelDescent, tasks_bid: float | None) -> bool:
        self._has_tasks_tuned |= tasks_bid is not None
        self._was_outbid = self._step_bid(descent) > (tasks_bid or 0.0)
        return self._was_outbid or (self._may_stop and self._plateau.is_reached)

    def _step_bid(self, descent: ModelDescent) -> float:
        budget, secs = self.budget, descent.step_secs
        is_brief = budget.trials is not None and budget.trials < _TRIALS_FOR_STEPS * len(
            self._tasks
        )
        has_time = time.monotonic() + secs < self._end
        if is_brief or not has_time or descent.spent_secs + secs > _MOST_FOR_STEPS * budget.secs:
            return 0.0
        return descent.bid(has_tasks_tuned=self._has_tasks_tuned)

    def _follow(self, descent: ModelDescent) -> None:
        """Take the tasks from the model as it is now."""
        workload, shares, model = self.workload, descent.shares(), descent.model
        if workload.model and model.mod.same_as(workload.model.mod):
            workload = replace(workload, model=model)
        else:
            workload = workload.with_model(model, self.machine.target)
        self._adopt(workload.promoting(lambda task: shares[task.name] > _LEAST_SHARE))
        self._describe()

    def _setting_of(self, context: ms.TuneContext) -> Setting | None:
        task = self._tasks[self.directory.line_of(context.mod)]
        assert self._descent is not None
        return Setting(str(self._runtime), task.weights, self._descent.weight_bytes)
