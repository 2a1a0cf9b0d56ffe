"""What has been tried for one task, in this run or an earlier one."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule

from .sketch import REFUSALS
from .space import Point, Space

Samples = Sequence[float] | None  # `None` for a failure
_FAILED_SECS = 1e9  # MetaSchedule stores a failure as 1e10 seconds


def samples_of(run_secs: Any) -> Samples:
    samples = [float(secs) for secs in run_secs or ()]
    return samples if samples and all(0 < secs < _FAILED_SECS for secs in samples) else None


def mean_secs(samples: Samples) -> float:
    return statistics.fmean(samples) if samples else math.inf


class History:
    """What has been tried for one task, in this run or in its stored `records`."""

    def __init__(self, space: Space, records: Sequence[ms.database.TuningRecord]) -> None:
        self.timings: dict[Point, Samples] = {}
        self.claimed: set[Point] = set()  # measured, in flight, or known to be invalid
        self._space, self._hashes = space, set[int]()
        for record in sorted(records, key=lambda record: mean_secs(samples_of(record.run_secs))):
            with contextlib.suppress(*REFUSALS):  # a stale trace, which no longer fits the workload
                schedule = record.as_measure_candidate().sch
                if self.claim(point := space.locate(record.trace), schedule):
                    self.timings.setdefault(point, samples_of(record.run_secs))

    def claim(self, point: Point, schedule: Schedule) -> bool:
        """Reserve a schedule for measuring, unless it is unsound or its module has been tried."""
        self.claimed.add(point)
        digest = tvm_ffi.structural_hash(schedule.mod)
        is_new = digest not in self._hashes
        self._hashes.add(digest)
        return is_new and not self._space.hazards.unsound_steps(schedule.trace)
