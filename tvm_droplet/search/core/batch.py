"""The candidates of one batch."""

from __future__ import annotations

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Schedule

from .history import History
from .space import Point, Space


def as_candidate(schedule: Schedule) -> ms.MeasureCandidate:
    args_info = ms.arg_info.ArgInfo.from_entry_func(schedule.mod, remove_preproc=True)
    return ms.MeasureCandidate(schedule, args_info)


class Batch:
    """Candidates to measure together, each valid and postprocessed."""

    def __init__(self, size: int, space: Space, history: History) -> None:
        self.points: list[Point] = []
        self.candidates: list[ms.MeasureCandidate] = []
        self.room, self._space, self._history = size, space, history

    def offer(self, point: Point) -> bool:
        """Add a point if it makes a new schedule."""
        replayed = None if point in self._history.claimed else self._space.replay(point, 1)
        self._history.claimed.add(point)
        return replayed is not None and self._add_if_new(*replayed)

    def offer_candidate(self, candidate: ms.MeasureCandidate) -> bool:
        """Add another strategy's candidate, if it is new."""
        return self._add_if_new(self._space.locate(candidate.sch.trace), candidate.sch)

    def add(self, point: Point, schedule: Schedule) -> None:
        self.points.append(point)
        self.candidates.append(as_candidate(schedule))
        self.room -= 1

    def _add_if_new(self, point: Point, schedule: Schedule) -> bool:
        if is_new := point not in self._history.timings and self._history.claim(point, schedule):
            self.add(point, schedule)
        return is_new
