"""The candidates of one batch."""

from __future__ import annotations

import numpy as np
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule

from .history import History
from .space import Point, Space


def as_candidate(schedule: Schedule) -> ms.MeasureCandidate:
    args_info = ms.arg_info.ArgInfo.from_entry_func(schedule.mod, remove_preproc=True)
    return ms.MeasureCandidate(schedule, args_info)


class Batch:
    """Candidates to measure together: each valid, postprocessed and never tried before."""

    def __init__(self, size: int, space: Space, history: History, rng: np.random.Generator) -> None:
        self.points: list[Point] = []
        self.candidates: list[ms.MeasureCandidate] = []
        self.room = size
        self._space, self._history, self._rng = space, history, rng

    def offer(self, point: Point, centre: Point | None = None) -> bool:
        """Add a point if it makes a new schedule. With a `centre`, it is a step from there."""
        replayed = None if point in self._history.claimed else self._replay(point, centre)
        return replayed is not None and self._add(*replayed, centre)

    def offer_candidate(self, candidate: ms.MeasureCandidate) -> bool:
        """Add another strategy's candidate, if it is new."""
        return self._add(self._space.locate(candidate.sch.trace), candidate.sch, None)

    def _replay(self, point: Point, centre: Point | None) -> tuple[Point, Schedule] | None:
        self._history.claimed.add(point)
        return self._space.replay(point, int(self._rng.integers(1, 2**31 - 1)))

    def _add(self, point: Point, schedule: Schedule, centre: Point | None) -> bool:
        if point in self._history.timings or not self._history.claim(point, schedule):
            return False
        self.points.append(point)
        self.candidates.append(as_candidate(schedule))
        self.room -= 1
        return True
