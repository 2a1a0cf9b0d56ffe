"""The candidates of one batch: each valid, postprocessed and never tried before."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate
from tvm.s_tir.meta_schedule.arg_info import ArgInfo

from .history import History
from .space import Point, Space

EXPLORATION, DESCENT = "exploration", "descent"


@dataclass(frozen=True)
class Proposal:
    point: Point
    candidate: MeasureCandidate
    phase: str
    move: str  # in words, for a step of the descent


class Batch:
    def __init__(self, size: int, space: Space, history: History, rng: np.random.Generator) -> None:
        self.proposals: list[Proposal] = []
        self.invalid = self.repeated = 0
        self._size = size
        self._space = space
        self._history = history
        self._rng = rng

    @property
    def room(self) -> int:
        return self._size - len(self.proposals)

    def offer(self, point: Point, centre: Point | None = None) -> bool:
        """Add a point if it makes a new schedule. With a `centre`, it is a step from there."""
        if self._history.is_known(point):
            self.repeated += 1
            return False
        replayed = self._space.replay(point, int(self._rng.integers(1, 2**31 - 1)))
        if None not in point.values:
            self._history.dismiss(point)
        if replayed is None:
            self.invalid += 1
            return False
        return self.offer_schedule(*replayed, centre)

    def offer_schedule(self, point: Point, schedule: Schedule, centre: Point | None = None) -> bool:
        if point in self._history.timings or not self._history.claim(point, schedule):
            self.repeated += 1
            return False
        arguments = ArgInfo.from_entry_func(schedule.mod, remove_preproc=True)
        phase, move = (
            (DESCENT, self._space.describe(centre, point)) if centre else (EXPLORATION, "")
        )
        self.proposals.append(Proposal(point, MeasureCandidate(schedule, arguments), phase, move))
        return True
