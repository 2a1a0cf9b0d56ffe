"""The run of a model on this machine's CPU, where the whole model can be timed too.

Its time goes in cycles, each of three parts: the layers' joint descent, the model's own steps, and
MetaSchedule's loop for the other kernels.
"""

import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..compiler.variants import Lowered, with_choices
from ..cpu.arithmetics import EXACT
from ..errors import writing_to
from ..measure.in_model import Setting
from ..program.linking import link_for_trials
from ..report.summary import ModelSummary
from ..scheduler.dynatune import DynaTune, SchedulerHooks
from ..targets.linker import find_linker
from ..targets.target import threads_of
from ..workdir.database import best_secs
from ..workdir.models import ModelRecord
from ..workdir.profile import Profile
from .model_build import Built
from .model_descent import ModelDescent
from .model_figures import figures_of, figures_secs
from .model_layers import ModelLayers
from .narrowing import Narrowing
from .result import Result
from .resuming import with_recorded_tasks
from .run import Run
from .workload import Task

_LEAST_SHARE = 0.007  # a kernel with so much of a call may have 1% once the others are tuned
_LEAST_TASK_SECS = 1.5  # for a kernel that is no layer to get anywhere
_HEADROOM = 2.0  # such a kernel starts further from its best, and so gets more than its share
_MOST_FOR_STEPS = 0.3  # of the time
_FOR_ARITHMETIC = 0.8  # of the time, at most; it gains far more than the schedules do
_TRIALS_FOR_STEPS = 16  # for each task; a smaller budget of trials is meant to be over quickly
_CYCLE_SECS = 15.0  # at first; later a cycle is half of the time so far
_LEAST_GAIN = 0.005  # of a call, for the other kernels to get another turn
_PATIENCE = 40


@dataclass(eq=False)
class ModelRun(Run):
    keep_going: bool = False

    def finish(self) -> Result:
        self._descent: ModelDescent | None = None
        self._narrowing: Narrowing | None = None
        self._is_settled, self._error = False, 0.0
        with writing_to("the temporary folder"):
            scratch = tempfile.TemporaryDirectory()
        with scratch as folder:
            self._runtime = Path(folder, "runtime.so")
            return super().finish()

    def _prepare(self, *, has_budget: bool) -> None:
        target, directory = self.machine.target, self.directory
        built = self._narrowed(has_budget=has_budget) if self.workload.tolerance else None
        model = self.workload.model
        if model and has_budget and (built := built or Built.of(model, directory.database, target)):
            self._record = directory.models.setdefault(self.workload.name, ModelRecord())
            self._record.latencies = None  # they would be another library's, if this run is cut off
            is_untuned = not model.chosen and not model.exact and not self._tuned()
            self._untuned = built if is_untuned else None
            self._descent = ModelDescent(built, target, directory, self._record)
            noise = model.accuracy.tolerance if model.exact and model.accuracy else 0.0
            noise = max(noise, model.noise)
            parts = self._recorder, target, model.reference.tolerance, self.experience, self.seed
            self._layers = ModelLayers(*parts, self._trials_left_of, noise)
            self._runner.setting_of = self._setting_of
            self._follow(self._descent)

    def _narrowed(self, *, has_budget: bool) -> Built:
        """The arithmetic comes first, for it decides which kernels there are to tune."""
        with self.progress.stage("choosing each layer's arithmetic"):
            self._narrowing = Narrowing(self.workload, self.directory, self.machine.target)
            if has_budget:
                now = time.monotonic()
                self._narrowing.search(now + _FOR_ARITHMETIC * (self.budget.deadline - now))
            built = self._narrowing.checked()
        self._narrowing.advise(built.model)
        self._preparing_secs = time.monotonic() - self.budget.start
        self._take_up(built.model)
        return built

    def _take_up(self, model: Lowered) -> None:
        workload = self.workload.with_model(model, self.machine.target)
        self._adopt(with_recorded_tasks(workload, self.directory))
        self._describe()

    def _search(self) -> None:
        if (descent := self._descent) is None:
            return super()._search()
        ranges = sum(x.most / x.usual for x in descent.model.dimensions)
        closing = descent.build_secs + figures_secs(descent.secs) + 4 * ranges * descent.secs
        if descent.model.exact:  # its examples are run again
            closing += descent.build_secs + len(self.workload.examples) * descent.secs
        self._kept_back_secs = min(closing, self.budget.secs / 4)
        end = self.budget.deadline - self._kept_back_secs
        self._builder.is_impatient = True
        self._layers.follow(descent.centre, self._tasks)
        while self._cycle(descent, end):
            pass
        may_go_on = self._may_stop and all(self._trials_left_of(line) > 0 for line in self._tasks)
        self._is_settled = may_go_on and time.monotonic() < end - 2 * descent.step_secs
        if self._trials_left and end == math.inf:  # they go to points that are further away
            self._spend(end, self._tasks)
        self._builder.is_impatient = False
        return self._layers.close()

    def _cycle(self, descent: ModelDescent, end: float) -> bool:
        """Says whether another one may gain."""
        start, before = time.monotonic(), len(self._trials)
        secs = min(max(_CYCLE_SECS, (start - self.budget.start) / 2), end - start)
        secs = end - start if end - start < 1.5 * secs else secs  # or a stump would be left
        share = self._share_of_others(descent)
        for_others = math.ceil(share * self._trials_left) if self.budget.trials else 0
        for_layers = self._trials_left - for_others
        until = start + (1 - share) * secs if end < math.inf else end
        has_raced = self._descend_layers(until, for_layers)
        # A step has seldom paid, so it gets only time that the layers can spare.
        can_spare = self._layers.is_settled or not has_raced
        has_stepped = can_spare and self._take_steps(descent, end)
        others_end = min(time.monotonic() + share * secs, end) if end < math.inf else end
        others_gain = self._tune_others(descent, others_end)
        if not self._trials_left or time.monotonic() > end - _LEAST_TASK_SECS:
            return False
        if not self._may_stop:
            return len(self._trials) > before or (has_raced and end < math.inf)
        has_layers_left = has_raced and not self._layers.is_settled
        return has_layers_left or has_stepped or others_gain > _LEAST_GAIN

    def _descend_layers(self, deadline: float, trials: float) -> bool:
        """Says whether there was a heat."""
        most, heats = len(self._trials) + trials, 0
        self._layers.begin(trials)
        while (left := most - len(self._trials)) > 0:
            if not self._layers.run_heat(deadline, left, persists=not self._may_stop):
                break
            heats += 1
        return heats > 0

    def _take_steps(self, descent: ModelDescent, end: float) -> bool:
        """Says whether the model has changed."""
        trials, steps = self.budget.trials or math.inf, len(self._record.steps)
        while (
            trials >= _TRIALS_FOR_STEPS * len(self._tasks)
            and descent.has_steps_left
            and descent.spent_secs + descent.step_secs < _MOST_FOR_STEPS * self.budget.secs
            and time.monotonic() + descent.step_secs < end
        ):
            descent.step()
        if len(self._record.steps) == steps:
            return False
        self._follow(descent)
        self._layers.follow(descent.centre, self._tasks)
        self._layers.begin(self._trials_left)
        return True

    def _tune_others(self, descent: ModelDescent, deadline: float) -> float:
        """Returns the share of a call that this has saved, by the records."""
        database, shares = self.directory.database, descent.shares()
        others = self._others()
        if (
            not others
            or not self._trials_left
            or deadline - time.monotonic() < _LEAST_TASK_SECS / 2
        ):
            return 0.0
        before = {line: best_secs(database, task.mod) for line, task in others.items()}
        self._spend(deadline, others)
        ratios = {
            task.kernel: (best_secs(database, task.mod) or 0.0) / (before[line] or math.inf)
            for line, task in others.items()
        }
        return sum(shares[name] * (1 - ratio) for name, ratio in ratios.items())

    def _others(self) -> dict[int, Task]:
        return {line: x for line, x in self._tasks.items() if line not in self._layers.layers}

    def _share_of_others(self, descent: ModelDescent) -> float:
        """Of the time."""
        others, shares = self._others(), descent.shares()
        if not self._layers.layers:
            return 1.0
        own = sum(shares[name] for name in {task.kernel for task in others.values()})
        least = len(others) * _LEAST_TASK_SECS / _CYCLE_SECS
        return min(max(_HEADROOM * own, least), max(own, 0.5), 0.9)

    def _scheduler(self, deadline: float) -> ms.TaskScheduler:
        if self._descent is None:
            return super()._scheduler(deadline)
        scheduler = DynaTune(seed=self.seed, patience=_PATIENCE)
        scheduler.hooks = SchedulerHooks(
            *(self._sizer, deadline, self.directory.log_of),
            persist=not self._may_stop,
            flop_of=lambda mod: self._tasks[self.directory.line_of(mod)].flop,
        )
        return scheduler

    def _verify(self) -> None:
        super()._verify()
        if (descent := self._descent) is None:
            return
        model, target = descent.model, self.machine.target
        tuned: Built | None
        if model.exact and self._narrowing:  # other schedules may have changed its last bits
            tuned = self._narrowing.checked()
            self._take_up(tuned.model)
        else:
            tuned = Built.of(model, self.directory.database, target)
        untuned = self._untuned or Built.of(with_choices(model, {}), None, target)
        assert tuned and untuned
        figures = figures_of(tuned, untuned, threads_of(target))
        self._record.latencies, self._record.profile = figures.latencies, figures.profile
        self.directory.store_models()
        self._error = figures.error
        for line, task in self._tasks.items():
            times, layer = self._times[line], self._layers.layers.get(line)
            if tuned.are_usual(task.sizes) and task.kernel in figures.kernels:
                times.secs, times.gain_over_untuned = figures.kernels[task.kernel]
                times.descent_gain = times.gain_over_untuned if layer else None
            elif layer and layer.secs:
                times.secs = layer.secs / task.calls

    def _is_due(self, line: int) -> bool:
        is_placed = self._descent is not None and line in self._layers.layers
        return not is_placed and super()._is_due(line)

    @property
    def _times_figures(self) -> bool:
        return self._descent is None and super()._times_figures

    def _of_the_model(self) -> dict[str, Any]:
        record = self.directory.models.get(self.workload.name)
        if not (record and (timed := record.latencies)) or not (self._descent or self._tuned()):
            return super()._of_the_model()
        assert self.workload.model is not None
        if _layers_of(record.profile) != _layers_of(self.workload.model):
            return super()._of_the_model()  # the stored times are of another mixture
        gain, steps = math.prod(step.gain for step in record.steps), len(record.steps)
        secs = timed.secs, timed.untuned_secs, timed.onnxruntime_secs
        sizes = record.profile.sizes if record.profile else {}
        model = ModelSummary(*secs, steps, gain, sizes, self._error or None)
        return {"model": model, "settled": self._is_settled}

    @property
    def _may_stop(self) -> bool:
        return not self.keep_going and self.budget.trials is None

    def _follow(self, descent: ModelDescent) -> None:
        """Take the tasks from the model as it is now."""
        workload, shares, model = self.workload, descent.shares(), descent.model
        if workload.model and model.mod.same_as(workload.model.mod):
            workload = replace(workload, model=model)
        else:
            workload = workload.with_model(model, self.machine.target)
        secs_left = max(self.budget.deadline - time.monotonic(), _LEAST_TASK_SECS)
        least = max(_LEAST_SHARE, _LEAST_TASK_SECS / secs_left / _HEADROOM)
        self._adopt(workload.promoting(lambda task: shares[task.kernel] > least))
        self._describe()

    def _setting_of(self, context: ms.TuneContext) -> Setting | None:
        task = self._tasks[self.directory.line_of(context.mod)]
        assert self._descent is not None
        if not self._runtime.exists():
            link_for_trials(find_linker(), self._runtime)
        return Setting(str(self._runtime), task.weights, self._descent.weight_bytes)


def _layers_of(owner: Lowered | Profile | None) -> dict[str, str]:
    """Those that are narrowed."""
    layers = owner.accuracy.layers if owner and owner.accuracy else {}
    return {layer: name for layer, name in layers.items() if name != EXACT}
