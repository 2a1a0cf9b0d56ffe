"""The candidates of one batch: each valid, postprocessed and never tried before."""

from dataclasses import dataclass

import numpy as np
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate
from tvm.s_tir.meta_schedule.arg_info import ArgInfo

from .history import History
from .space import Point, Space

EXPLORATION, DESCENT = "exploration", "descent"

# LLVM takes about a millisecond for each unrolled store, and then seconds from a thousand on.
_MOST_CODE_OF_A_START, _MOST_CODE_OF_A_STEP = 300, 700


@dataclass(frozen=True)
class Proposal:
    point: Point
    candidate: MeasureCandidate
    phase: str
    move: str  # in words, for a step of the descent


def as_candidate(schedule: Schedule) -> MeasureCandidate:
    return MeasureCandidate(schedule, ArgInfo.from_entry_func(schedule.mod, remove_preproc=True))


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

    def offer(self, point: Point, centre: Point | None = None, *, any_size: bool = False) -> bool:
        """Add a point if it makes a new schedule that is quick to compile, or of `any_size`.

        With a `centre`, it is a step from there.
        """
        if point in self._history.claimed:
            self.repeated += 1
            return False
        replayed = self._space.replay(point, int(self._rng.integers(1, 2**31 - 1)))
        if replayed and not any_size and self._is_too_large(*replayed, centre):
            self.repeated += 1
            return False
        if None not in point.values:
            self._history.claimed.add(point)
        if replayed is None:
            self.invalid += 1
            return False
        return self.offer_schedule(*replayed, centre)

    def offer_schedule(self, point: Point, schedule: Schedule, centre: Point | None = None) -> bool:
        if point in self._history.timings or not self._history.claim(point, schedule):
            self.repeated += 1
            return False
        phase, move = (
            (DESCENT, self._space.describe(centre, point))
            if centre
            else (EXPLORATION, self._space.describe_start(point))
        )
        self.proposals.append(Proposal(point, as_candidate(schedule), phase, move))
        return True

    def _is_too_large(self, point: Point, schedule: Schedule, centre: Point | None) -> bool:
        size = self._space.avoidable_code(point, schedule)
        if centre is None:
            return size > _MOST_CODE_OF_A_START
        if size <= _MOST_CODE_OF_A_STEP:
            return False
        # Another tuner's winner may be larger, and must still have neighbours.
        replayed = self._space.replay(centre, 1)
        inherited = self._space.avoidable_code(*replayed) if replayed else 0
        return inherited <= _MOST_CODE_OF_A_STEP or size > 2 * inherited
