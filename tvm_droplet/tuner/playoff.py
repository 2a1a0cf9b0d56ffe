"""Time a task's leading records against its best once more.

A stored order can be wrong: stock MetaSchedule's rests on single readings, and a neighbour on the
machine can favour one kernel for seconds on end. A record that wins is stored again.
"""

from collections.abc import Sequence

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..search.batch import EXPLORATION
from ..workdir.database import best_secs, mean_secs, ranked_records
from .recorder import Recorder

_FOREIGN_RIVALS = 5
_QUICKEST_RIVALS = 3


def review(recorder: Recorder, context: ms.TuneContext) -> None:
    """For records that another tuner has written."""
    best, *rivals = ranked_records(recorder.directory.database, context.mod, 1 + _FOREIGN_RIVALS)
    _play(recorder, context, best, rivals)


def final(recorder: Recorder, context: ms.TuneContext) -> float | None:
    """At a run's end. Returns how much faster the best is than the best of exploration."""
    database, log = recorder.directory.database, recorder.directory.log_of(context.mod)
    ranked = ranked_records(database, context.mod)
    pairs = list(zip(ranked, log.entries_for(map(mean_secs, ranked)), strict=True))
    start = next((r for r, trial in pairs if not trial or trial.phase == EXPLORATION), None)
    # Noise only slows a kernel, so one quick reading makes it a rival.
    readings = {r: min(trial.raw_secs) for r, trial in pairs[1:] if trial and trial.raw_secs}
    quickest = sorted(readings, key=readings.__getitem__)[:_QUICKEST_RIVALS]
    rivals = [r for r in dict.fromkeys([start, *ranked[1:2], *quickest]) if r is not None]
    secs = _play(recorder, context, ranked[0], [r for r in rivals if not r.same_as(ranked[0])])
    start_secs, end_secs = secs.get(start), best_secs(database, context.mod)
    return start_secs / end_secs if start_secs and end_secs else None


def _play(
    recorder: Recorder, context: ms.TuneContext, best: TuningRecord, rivals: Sequence[TuningRecord]
) -> dict[TuningRecord, float | None]:
    candidates = [record.as_measure_candidate() for record in rivals]
    return dict(zip(rivals, recorder.retime(context, candidates, mean_secs(best)), strict=True))
