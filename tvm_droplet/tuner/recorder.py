"""Store each batch in the work directory: the records, and how they came about."""

from __future__ import annotations

import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..measure.contest import NOT_MEASURED
from ..search.batch import Batch
from ..workdir.database import mean_secs
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import Trial

_FAILED_SECS = 1e10  # MetaSchedule's mark
_STAGES = ("search", "build", "measure")


@derived_object
class Recorder(ms.measure_callback.PyMeasureCallback):
    """Takes the place of MetaSchedule's three callbacks. Tasks go by their workload's line."""

    def __init__(
        self,
        directory: WorkDirectory,
        builder: Any,
        runner: Any,
        start: float,
        on_stored: Callable[[list[Trial]], None],
    ) -> None:
        self._directory = directory
        self._builder = builder
        self._runner = runner
        self._on_stored = on_stored
        self._origin = start - max((trial.time for trial in directory.trials), default=0.0)
        self._batches: dict[int, Batch] = {}  # in flight
        self._spent: defaultdict[int, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(_STAGES, 0.0)
        )
        self._building: int | None = None
        self._charged = {"build": 0.0, "measure": 0.0}

    def note_batch(self, line: int, batch: Batch, search_secs: float) -> None:
        if self._building is not None:
            self._charge(self._building, "build", self._builder._busy_secs)
        self._batches[line], self._building = batch, line
        self._spent[line]["search"] += search_secs

    def apply(
        self, task_scheduler: Any, task_id: int, candidates: Any, built: Any, results: Any
    ) -> None:
        context = task_scheduler.tasks_[task_id].ctx
        batch = self._batches.pop(self._directory.line_of(context.mod))
        origins = [(proposal.phase, proposal.move) for proposal in batch.proposals]
        self.store(context, candidates, built, results, origins)

    def store(
        self,
        context: Any,
        candidates: Any,
        built: Any,
        results: Any,
        origins: list[tuple[str, str]],
    ) -> None:
        line = self._directory.line_of(context.mod)
        # What was cut off stays untried, and so can be measured when the run is resumed.
        rows = [
            row
            for row in zip(candidates, built, results, origins, strict=True)
            if not str(row[2].error_msg).startswith(NOT_MEASURED)
        ]
        spent, now = self._spent_each(line, len(rows)), round(time.monotonic() - self._origin, 3)
        workload = self._directory.database.commit_workload(context.mod)
        records, trials = [], []
        for candidate, artifact, result, (phase, move) in rows:
            error = None if result.error_msg is None else str(result.error_msg)
            secs = [_FAILED_SECS] if error else result.run_secs
            trace, arguments = candidate.sch.trace, candidate.args_info
            records.append(
                ms.database.TuningRecord(trace, workload, secs, context.target, arguments)
            )
            raw = self._runner._raw_secs.get(artifact.artifact_path, [])
            mean = None if error else mean_secs(result)
            trials.append(
                Trial(now, str(context.task_name), line, phase, move, mean, raw, error, spent)
            )
        self._directory.store(records, trials)
        for artifact in built:
            if artifact.artifact_path:
                shutil.rmtree(Path(artifact.artifact_path).parent, ignore_errors=True)
        self._on_stored(trials)

    def _spent_each(self, line: int, trials: int) -> dict[str, float]:
        """Each trial's part of the batch's seconds, by stage."""
        # While a fleet times this batch, the builder may already have worked for another.
        builds_for = self._building if self._building in self._batches else None
        self._charge(line if builds_for is None else builds_for, "build", self._builder._busy_secs)
        self._charge(line, "measure", self._runner._busy_secs)
        spent = self._spent.pop(line)
        return {stage: round(spent[stage] / max(trials, 1), 5) for stage in _STAGES}

    def _charge(self, line: int, stage: str, total_secs: float) -> None:
        self._spent[line][stage] += total_secs - self._charged[stage]
        self._charged[stage] = total_secs
