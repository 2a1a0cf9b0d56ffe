"""Time a task's leading records against its best once more.

A stored order can be wrong: stock MetaSchedule's rests on single readings, and a neighbour on the
machine can favour one kernel for seconds on end. A record that wins is stored again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..search.batch import EXPLORATION
from ..targets.target import device_kind
from ..workdir.database import mean_secs
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import RETIMING
from .recorder import Recorder

_FOREIGN_RIVALS = 5
_QUICKEST_RIVALS = 3


@dataclass(frozen=True)
class Playoff:
    directory: WorkDirectory
    builder: Any
    runner: Any
    recorder: Recorder

    def review(self, context: ms.TuneContext) -> None:
        """For records that another tuner has written."""
        self._play(context, self.directory.ranked(context.mod, 1 + _FOREIGN_RIVALS)[1:])

    def final(self, context: ms.TuneContext) -> float | None:
        """At a run's end. Returns how much faster the best is than the best of exploration."""
        ranked, trials = self.directory.ranked(context.mod), self.directory.trials_of(context.mod)
        logged = {_mark(trial.secs): trial for trial in trials if trial.secs and trial.raw_secs}
        pairs = [(record, logged.get(_mark(mean_secs(record)))) for record in ranked]
        start = next((r for r, trial in pairs if not trial or trial.phase == EXPLORATION), None)
        # Noise only slows a kernel, so one quick reading makes it a rival.
        readings = {record: min(trial.raw_secs) for record, trial in pairs[1:] if trial}
        quickest = sorted(readings, key=readings.__getitem__)[:_QUICKEST_RIVALS]
        rivals = [r for r in dict.fromkeys([start, *ranked[1:2], *quickest]) if r is not None]
        secs = self._play(context, [rival for rival in rivals if not rival.same_as(ranked[0])])
        if start not in secs:
            return None
        return secs[start] / mean_secs(self.directory.ranked(context.mod, 1)[0])

    def _play(self, context: ms.TuneContext, records: Sequence[Any]) -> dict[Any, float]:
        """The time, on the stored scale, of each record that could be timed."""
        best_secs = mean_secs(self.directory.ranked(context.mod, 1)[0])
        candidates = [record.as_measure_candidate() for record in records]
        self.runner.begin_task(context)
        inputs = [ms.builder.BuilderInput(c.sch.mod, context.target) for c in candidates]
        built = zip(records, candidates, self.builder.build(inputs), strict=True)
        usable = [entry for entry in built if entry[2].error_msg is None]
        device = device_kind(context.target)
        jobs = [ms.runner.RunnerInput(b.artifact_path, device, c.args_info) for _, c, b in usable]
        secs = {}
        for (record, candidate, artifact), future in zip(
            usable, self.runner.run(jobs), strict=True
        ):
            result = future.result()
            if result.error_msg is None:
                secs[record] = mean_secs(result)
                if secs[record] < best_secs:
                    self.recorder.store(
                        context, [candidate], [artifact], [result], [(RETIMING, "")]
                    )
        return secs


def _mark(secs: float) -> str:
    """A record and its trial have the same mean, as far as the files keep digits."""
    return f"{secs:.9e}"
