"""Time a task's leading records against its best once more.

A stored order can be wrong: stock MetaSchedule's rests on single readings, and a neighbour on the
machine can favour one kernel for seconds on end. A record that wins is stored again.
"""

from collections.abc import Sequence

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..search.batch import EXPLORATION
from ..workdir.database import mean_secs, ranked_records
from ..workdir.trial_log import Trial
from .recorder import Challenger, Recorder

_FOREIGN_RIVALS = 5
_QUICKEST_RIVALS = 3


def review(recorder: Recorder, context: ms.TuneContext) -> None:
    """For records that another tuner has written."""
    best, *rivals = ranked_records(recorder.directory.database, context.mod, 1 + _FOREIGN_RIVALS)
    _play(recorder, context, best, rivals)


def best_explored(recorder: Recorder, context: ms.TuneContext) -> TuningRecord | None:
    """The best record that is not the descent's."""
    pairs = _with_trials(recorder, context)
    return next((r for r, trial in pairs if not trial or trial.phase == EXPLORATION), None)


def final(recorder: Recorder, context: ms.TuneContext) -> None:
    """At a run's end."""
    pairs = _with_trials(recorder, context)
    ranked = [record for record, _ in pairs]
    # Noise only slows a kernel, so one quick reading makes it a rival.
    readings = {r: min(trial.raw_secs) for r, trial in pairs[1:] if trial and trial.raw_secs}
    quickest = sorted(readings, key=readings.__getitem__)[:_QUICKEST_RIVALS]
    _play(recorder, context, ranked[0], list(dict.fromkeys([*ranked[1:2], *quickest])))


def _with_trials(
    recorder: Recorder, context: ms.TuneContext
) -> list[tuple[TuningRecord, Trial | None]]:
    """The fastest first."""
    ranked = ranked_records(recorder.directory.database, context.mod)
    trials = recorder.directory.log_of(context.mod).entries_for(map(mean_secs, ranked))
    return list(zip(ranked, trials, strict=True))


def _play(
    recorder: Recorder, context: ms.TuneContext, best: TuningRecord, rivals: Sequence[TuningRecord]
) -> None:
    challengers = [Challenger(record.as_measure_candidate()) for record in rivals]
    recorder.retime(context, challengers, mean_secs(best))
