"""Store each batch in the work directory: the records, and how they came about."""

from __future__ import annotations

import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..measure.workers import OUT_OF_TIME
from ..search.batch import Batch
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import Trial

_FAILED_SECS = 1e10  # MetaSchedule's mark


@derived_object
class Recorder(ms.measure_callback.PyMeasureCallback):
    """Takes the place of MetaSchedule's three callbacks."""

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
        self._batch: Batch | None = None
        self._search_secs = self._measure_secs = 0.0

    def note_batch(self, batch: Batch, search_secs: float) -> None:
        self._batch = batch
        self._search_secs += search_secs

    def apply(
        self, task_scheduler: Any, task_id: int, candidates: Any, built: Any, results: Any
    ) -> None:
        assert self._batch is not None
        origins = [(proposal.phase, proposal.move) for proposal in self._batch.proposals]
        self.store(task_scheduler.tasks_[task_id].ctx, candidates, built, results, origins)

    def store(
        self,
        context: Any,
        candidates: Any,
        built: Any,
        results: Any,
        origins: list[tuple[str, str]],
    ) -> None:
        line = self._directory.line_of(context.mod)
        # What the deadline cut off stays untried, and so can be measured when the run is resumed.
        rows = [
            row
            for row in zip(candidates, built, results, origins, strict=True)
            if row[2].error_msg != OUT_OF_TIME
        ]
        spent, now = self._spent(len(rows)), round(time.monotonic() - self._origin, 3)
        workload = self._directory.database.commit_workload(context.mod)
        records, trials = [], []
        for candidate, artifact, result, (phase, move) in rows:
            error = None if result.error_msg is None else str(result.error_msg)
            secs = [_FAILED_SECS] if error else [float(sample) for sample in result.run_secs]
            trace, arguments = candidate.sch.trace, candidate.args_info
            records.append(
                ms.database.TuningRecord(trace, workload, secs, context.target, arguments)
            )
            raw = self._runner._raw_secs.get(artifact.artifact_path, [])
            mean = None if error else statistics.fmean(secs)
            trials.append(
                Trial(now, str(context.task_name), line, phase, move, mean, raw, error, spent)
            )
        self._directory.store(records, trials)
        for artifact in built:
            if artifact.artifact_path:
                shutil.rmtree(Path(artifact.artifact_path).parent, ignore_errors=True)
        self._on_stored(trials)

    def _spent(self, trials: int) -> dict[str, float]:
        secs = {
            "search": self._search_secs,
            "build": self._builder._batch_secs,
            "measure": self._runner._busy_secs - self._measure_secs,
        }
        self._search_secs, self._measure_secs = 0.0, self._runner._busy_secs
        return {stage: round(value / max(trials, 1), 5) for stage, value in secs.items()}
