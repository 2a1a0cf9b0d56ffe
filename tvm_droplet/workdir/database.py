"""Questions to a MetaSchedule database."""

import statistics

import tvm
from tvm.s_tir.meta_schedule.database import Database, TuningRecord
from tvm.s_tir.meta_schedule.runner import RunnerResult

SAME_SECS = 1e-6  # the relative error of a time that has been through the files


def mean_secs(timed: TuningRecord | RunnerResult) -> float:
    """Of a tuning record or a runner's result. The database ranks by it."""
    return statistics.fmean(float(sample) for sample in timed.run_secs)


def ranked_records(
    database: Database | None, mod: tvm.IRModule, count: int | None = None
) -> list[TuningRecord]:
    """The workload's successful records, fastest first."""
    if database is None or not database.has_workload(mod):
        return []
    return list(database.get_top_k(database.commit_workload(mod), count or len(database)))


def best_secs(database: Database | None, mod: tvm.IRModule) -> float | None:
    return next(map(mean_secs, ranked_records(database, mod, 1)), None)
