"""The core's history, with a ranking of what is untried."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import tvm_ffi
from tvm.s_tir import Schedule, Trace
from tvm.s_tir.meta_schedule.database import TuningRecord

from .core import history as core
from .core.history import Samples, mean_secs, samples_of
from .core.sketch import REFUSALS
from .core.space import Point
from .named_sketch import tiles_of
from .plans.sketch import plan_of
from .space import Space

_FASTEST_KEPT, _OTHERS_KEPT = 120, 80  # of stored records, as starts for descents


def _inner_tiles(trace: Trace) -> tuple[tuple[int, ...], ...]:
    """Without the two outer levels, which can fuse into the same parallel loop."""
    if plan := plan_of(trace):
        return tuple(tiling.tile for tiling in plan)
    return tuple(tile[2:] or tile[-1:] for tile in tiles_of(trace))


class History(core.History):
    _space: Space

    def __init__(self, space: Space, records: Sequence[TuningRecord]) -> None:
        self._secs: dict[Point, float] = {}
        self._unhashed: dict[Hashable, list[TuningRecord]] = defaultdict(list)
        records = [record for record in records if not space.hazards.unsound_steps(record.trace)]
        if not any(samples_of(record.run_secs) for record in records):
            records = []  # where all has failed, the cause was hardly the schedules: try them again
        super().__init__(space, ())
        self.best: Point | None = None
        self.stored = len(records)
        self._restore(sorted(records, key=lambda record: mean_secs(samples_of(record.run_secs))))

    def claim(self, point: Point, schedule: Schedule) -> bool:
        for record in self._unhashed.pop(_inner_tiles(schedule.trace), ()):
            with contextlib.suppress(*REFUSALS):
                self._hashes.add(tvm_ffi.structural_hash(record.as_measure_candidate().sch.mod))
        return super().claim(point, schedule)

    def add(self, point: Point, samples: Samples) -> None:
        """A second timing takes the place of the first, unless it has failed."""
        if samples is None and self.timings.get(point):
            return
        self.claimed.add(point)
        self.timings[point], self._secs[point] = samples, mean_secs(samples)
        if samples and (self.best is None or self.speed(point) > 1):
            self.best = point
        elif point == self.best:  # it may have been slower this time
            self.best = min(self._secs, key=self._secs.__getitem__)

    def speed(self, point: Point) -> float:
        """As a share of the best."""
        return self._secs[self.best] / self._secs[point] if self.best else 0.0

    def rank(self, points: Sequence[Point]) -> list[Point]:
        """The untried ones, those first that the hardware's model clearly prefers."""
        fresh = [point for point in dict.fromkeys(points) if point not in self.claimed]
        return sorted(fresh, key=lambda point: -round(self._space.efficiency(point), 1))

    def _restore(self, records: Sequence[TuningRecord]) -> None:
        # Replaying every record would take as long again as opening the database. Equal modules
        # have equal inner tiles, so a record is replayed only when a candidate has the same.
        for record in records:
            self._unhashed[_inner_tiles(record.trace)].append(record)
        rest = records[_FASTEST_KEPT:]
        for record in [*records[:_FASTEST_KEPT], *rest[:: len(rest) // _OTHERS_KEPT + 1]]:
            with contextlib.suppress(*REFUSALS):  # a stale trace, which no longer fits the workload
                if (point := self._space.locate(record.trace)) not in self.timings:
                    self.add(point, samples_of(record.run_secs))
