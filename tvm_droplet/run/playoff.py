"""Time a task's leading records against its best once more."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..workdir.trial_log import RETIMING
from .recorder import Recorder


def mean_secs(run_secs: Any) -> float:
    return statistics.fmean(float(sample) for sample in run_secs)


def play_off(
    context: ms.TuneContext,
    best_secs: float,
    records: Sequence[Any],
    builder: Any,
    runner: Any,
    recorder: Recorder,
) -> list[float | None]:
    """Return each record's time on the stored scale, and store it again if it beat the best.

    A stored order can be wrong: stock MetaSchedule's rests on single readings, and a neighbour on
    the machine can favour one kernel for seconds on end.
    """
    candidates = [record.as_measure_candidate() for record in records]
    runner.begin_task(context)
    built = builder.build([ms.builder.BuilderInput(c.sch.mod, context.target) for c in candidates])
    usable = [i for i, artifact in enumerate(built) if artifact.error_msg is None]
    jobs = [
        ms.runner.RunnerInput(built[i].artifact_path, "cpu", candidates[i].args_info)
        for i in usable
    ]
    secs: list[float | None] = [None] * len(records)
    for i, future in zip(usable, runner.run(jobs), strict=True):
        result = future.result()
        if result.error_msg is None:
            secs[i] = mean = mean_secs(result.run_secs)
            if mean < best_secs:
                recorder.store(context, [candidates[i]], [built[i]], [result], [(RETIMING, "")])
    return secs
