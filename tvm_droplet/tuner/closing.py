"""Time a task's best record against what it is to be compared with, so that tuning can do no harm.

This follows the search, which would otherwise start its descents from a schedule without tiles.
"""

import math

import tvm_ffi
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from ..experience.starts import start_for
from ..layers.layer import DEFAULT_SCHEDULE
from ..report.summary import TaskTimes
from ..search.core.batch import as_candidate
from ..workdir.database import best_secs, ranked_records
from . import playoff
from .recorder import Challenger, Recorder
from .workload import Workload

_UNSCHEDULED = "unscheduled"


def challenge(recorder: Recorder, context: ms.TuneContext, workload: Workload) -> None:
    """The default becomes a record if it wins. Later ones have to beat that, so once is enough."""
    directory = recorder.directory
    best = best_secs(directory.database, context.mod) or math.inf
    if directory.log_of(context.mod).default_secs is None:
        recorder.retime(context, [_default(recorder, context, workload)], best)


def take_figures(
    recorder: Recorder,
    context: ms.TuneContext,
    workload: Workload,
    times: TaskTimes,
    *,
    with_unscheduled: bool,
) -> None:
    """The same challenge, with enough rounds for each gain that the summary shows."""
    database = recorder.directory.database
    rivals = {"default": _default(recorder, context, workload)}
    if start := playoff.best_explored(recorder, context):
        rivals["start"] = Challenger(start.as_measure_candidate())
    if with_unscheduled:
        rivals[_UNSCHEDULED] = Challenger(as_candidate(Schedule(context.mod)), _UNSCHEDULED)
    (record,) = ranked_records(database, context.mod, 1)
    best, before = record.as_measure_candidate().sch.mod, best_secs(database, context.mod) or 0.0
    others = {
        name: rival
        for name, rival in rivals.items()
        if rival.is_logged or not tvm_ffi.structural_equal(rival.candidate.sch.mod, best)
    }
    timed = recorder.retime(context, list(others.values()), before, thoroughly=True)
    secs = {name: before for name in rivals} | dict(zip(others, timed, strict=True))
    after = best_secs(database, context.mod) or before
    gains = {name: own / after for name, own in secs.items() if own}
    times.gain_over_untuned, times.descent_gain = gains.get("default"), gains.get("start")
    times.speedup = gains.get(_UNSCHEDULED)


def _default(recorder: Recorder, context: ms.TuneContext, workload: Workload) -> Challenger:
    func, is_of_model = context.mod["main"], workload.model is not None
    start = start_for(func, context.target, workload.experience, is_of_model=is_of_model)
    is_first = recorder.directory.log_of(context.mod).default_secs is None
    return Challenger(as_candidate(start), DEFAULT_SCHEDULE, is_logged=is_first)
