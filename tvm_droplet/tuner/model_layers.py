"""The joint descent of a model's layers, from and to its work directory."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from tvm.s_tir.meta_schedule.database import TuningRecord
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..experience.experience import Experience
from ..experience.habits import correct_habits, has_probes
from ..experience.starts import first_settings, likeness_of
from ..layers.catalogue import layer_of
from ..layers.knob import Settings, changes
from ..layers.layer import DEFAULT_SCHEDULE
from ..runtime.cores import usable_cores
from ..scheduler.plateau import Plateau
from ..search.batch import DESCENT, EXPLORATION
from ..search.core.axes import Values
from ..search.joint import JointDescent, Rival
from ..search.templates import settings_of
from ..verify.agreement import Tolerance
from ..workdir.database import best_secs, mean_secs, ranked_records
from ..workdir.trial_log import RETIMING
from .in_place import InPlace, PlacedLayer, Readings, launches_of, placed
from .model_build import Built
from .recorder import Recorder, Timed
from .workload import Task

_NEW_BY_CORE = 8  # rivals in one heat; building them takes about as long as timing them
_MOST_RIVALS = 3  # of one layer in one heat
_HEAT_SECS = 1.5
_BUILD_SECS = 0.3  # of one rival on one core, until that has been timed
#: What a new rival, and a whole heat, must be expected to take off a call.
_LEAST_WORTH, _LEAST_WORTH_OF_A_HEAT = 1e-4, 1e-3
_BEHIND = 1.002  # a rival that has not won is stored as slower than its centre
_DOUBTFUL = 1.03  # a stored rival that was as close as this may be timed again


class ModelLayers:
    def __init__(
        self,
        recorder: Recorder,
        target: Target,
        tolerance: Tolerance,
        experience: Experience,
        seed: int,
        trials_left_of: Callable[[int], float],
        noise: float = 0.0,
    ) -> None:
        self._trials_left_of = trials_left_of
        self._recorder, self._target, self._experience = recorder, target, experience
        self._in_place, self._plateau = InPlace(target, tolerance, seed, noise), Plateau()
        self._build_secs = _BUILD_SECS / usable_cores()
        self._stored: dict[PlacedLayer, set[Values]] = {}
        self.layers: dict[int, PlacedLayer] = {}  # by their workloads' lines
        #: Whether more heats are not expected to pay.
        self.is_settled = False

    def follow(self, built: Built, tasks: Mapping[int, Task]) -> None:
        """Take up those of the tasks that are layers, and that the model's calls reach."""
        former, self.layers, self.is_settled = self.layers, {}, False
        for line, task in tasks.items():
            if layer := self._placed(built, task):
                self.layers[line] = layer
                if line in former and former[line].centre == layer.centre:
                    layer.pairs = former[line].pairs

    def begin(self, trials: float) -> None:
        """Time the starts, the heaviest first. One without a record is a trial."""
        waiting = [layer for layer in self.layers.values() if not layer.versions]
        unrecorded = [layer for layer in waiting if not self._stored[layer]]
        unrecorded.sort(key=lambda layer: -layer.task.calls * layer.task.flop)
        left_out = unrecorded[int(min(trials, len(unrecorded))) :]
        starts = self._in_place.time_centres([x for x in waiting if x not in left_out])
        rows = []
        for layer, secs in starts.items():
            start = Timed(layer.task, layer.schedule(layer.centre), EXPLORATION, DEFAULT_SCHEDULE)
            if isinstance(secs, str):
                rows.append(start._replace(error=secs))
                self.layers = {line: x for line, x in self.layers.items() if x is not layer}
                continue
            self._remember(layer)
            if not self._stored[layer]:
                rows.append(start._replace(secs=float(np.median(secs)), raw_secs=secs.tolist()))
                self._stored[layer].add(layer.centre)
        self._store(rows)

    def run_heat(self, deadline: float, trials: float, *, persists: bool) -> bool:
        """Says whether there was time for one, and anything left to find out."""
        left = {x: self._trials_left_of(line) for line, x in self.layers.items() if x.versions}
        start, layers = time.monotonic(), [layer for layer in left if left[layer] > 0]
        timing_secs = min(_HEAT_SECS, (deadline - start) / 2)
        affordable = (deadline - start) / 2 / self._build_secs
        if not layers or affordable < 1:
            return False
        descent, secs = JointDescent(layers, self._experience), sum(x.secs for x in layers)
        most_new = int(min(_NEW_BY_CORE * usable_cores(), affordable, trials))
        most_each = int(min(_MOST_RIVALS, *(left[layer] for layer in layers)))
        rivals = descent.ask(most_each, most_new, 0.0 if persists else _LEAST_WORTH * secs)
        is_poor = sum(rival.worth for rival in rivals) < _LEAST_WORTH_OF_A_HEAT * secs
        self.is_settled = is_poor or self._plateau.is_reached
        new = sum(rival.values not in placed(rival).versions for rival in rivals)
        # A budget of trials alone would never run out on rivals that have had theirs.
        is_endless = deadline == math.inf and not any(rival.is_new for rival in rivals)
        if not rivals or is_endless or (self.is_settled and not persists):
            return False
        readings = self._in_place.time_rivals(layers, rivals, timing_secs)
        self._build_secs = self._in_place.build_secs / new if new else self._build_secs
        saved = self._conclude(descent, readings)
        self._plateau.record(time.monotonic() - start, saved / secs)
        return True

    def _conclude(self, descent: JointDescent, timed: Mapping[Rival, Readings | str]) -> float:
        """Move and store. Returns the seconds that this has taken off a call."""
        gains = {x: None if isinstance(own, str) else own.gains for x, own in timed.items()}
        believed = descent.tell(gains)
        beliefs = {(rival.layer, rival.values): rival.belief for rival in believed}
        centres = {layer: layer.centre for layer in descent.layers}
        winners = {(x.layer, x.values) for x in descent.move(believed)}
        rows, saved = [], 0.0
        for rival, readings in timed.items():
            layer, key = placed(rival), (rival.layer, rival.values)
            is_trial = rival.values not in self._stored[layer]
            if not is_trial and key not in winners:
                continue
            self._stored[layer].add(rival.values)
            move = ", ".join(changes(layer.settings(centres[layer]), layer.settings(rival.values)))
            phase = DESCENT if is_trial else RETIMING
            row = Timed(layer.task, layer.schedule(rival.values), phase, move)
            if isinstance(readings, str):
                rows.append(row._replace(error=readings))
                continue
            ratio = math.exp(-beliefs[key].gain)
            if key in winners:
                saved += layer.secs * (1 - ratio)
                self._remember(layer)
            else:
                ratio = max(ratio, _BEHIND)
            best = best_secs(self._recorder.directory.database, layer.task.mod) or 0.0
            rows.append(row._replace(secs=ratio * best, raw_secs=readings.secs.tolist()))
        self._store(rows)
        return saved

    def close(self) -> None:
        """The layers have served as the probes of this CPU."""
        if any(layer.pairs for layer in self.layers.values()):
            correct_habits(self._experience)
            self._experience.is_probed |= has_probes(self._experience)

    def _store(self, rows: list[Timed]) -> None:
        spent = {"build": self._in_place.build_secs, "measure": self._in_place.measure_secs}
        self._recorder.store_timed(rows, self._target, spent)

    def _remember(self, layer: PlacedLayer) -> None:
        self._experience.of(layer.likeness).settings = dict(layer.settings(layer.centre))

    def _placed(self, built: Built, task: Task) -> PlacedLayer | None:
        cpu = Cpu.of(self._target)
        assert cpu is not None
        if not (layer := layer_of(task.func, replace(cpu, habits=self._experience.habits))):
            return None
        records = ranked_records(self._recorder.directory.database, task.mod)
        if (clock := built.clock_at(task.sizes)) is None:
            return None
        launches = launches_of(task.kernel, built.program.kernels, clock.first_secs)
        if not launches or (records and not settings_of(records[0].trace)):
            return None

        def values_of(settings: Settings) -> Values:
            return tuple(settings.get(knob.name, knob.default) for knob in layer.knobs)

        likeness = likeness_of(task.func)
        stored = [values_of(_settings_in(record)) for record in records]
        start = values_of(first_settings(layer, likeness, self._experience))
        found = PlacedLayer(
            *(layer.knobs, likeness, next(iter(stored), start)),
            task=task,
            layer=layer,
            func=built.model.mod[task.kernel],
            launches=launches,
            clock=clock,
        )
        limit = _DOUBTFUL * mean_secs(records[0]) if records else 0.0
        close = {x for x, record in zip(stored, records, strict=True) if mean_secs(record) < limit}
        self._stored[found], found.ruled_out = set(stored), set(stored) - close
        return found


def _settings_in(record: TuningRecord) -> Settings:
    """One that an earlier release stored has no streaming, whatever is the default now."""
    return {"stream": False, **(settings_of(record.trace) or {})}
