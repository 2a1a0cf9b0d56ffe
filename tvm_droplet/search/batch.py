"""The core's batch, without what is slow to compile, and with each candidate's origin."""

from dataclasses import dataclass

import numpy as np
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate

from .core import batch as core
from .core.batch import as_candidate as as_candidate
from .core.space import Point
from .history import History
from .space import Space

EXPLORATION, DESCENT = "exploration", "descent"
AGAIN = "timed again"  # in place of a move

# LLVM takes about a millisecond for each unrolled store, and then seconds from a thousand on.
_MOST_CODE_OF_A_START, _MOST_CODE_OF_A_STEP = 300, 700


@dataclass(frozen=True)
class Proposal:
    point: Point
    candidate: MeasureCandidate
    phase: str
    move: str  # in words, for a step of the descent


class Batch(core.Batch):
    _space: Space

    def __init__(
        self,
        size: int,
        space: Space,
        history: History,
        rng: np.random.Generator,
        *,
        any_step: bool = False,
    ) -> None:
        """With `any_step`, a step of the descent is taken however slow it is to compile."""
        super().__init__(size, space, history, rng)
        self.proposals: list[Proposal] = []
        self.invalid = self.repeated = 0
        self._any_step, self._most_code_of_a_start = any_step, _MOST_CODE_OF_A_START

    def offer(self, point: Point, centre: Point | None = None) -> bool:
        self.repeated += point in self._history.claimed
        return super().offer(point, centre)

    def offer_seed(self, point: Point) -> bool:
        """A start that has won elsewhere may be as large as a step."""
        self._most_code_of_a_start = _MOST_CODE_OF_A_STEP
        is_added = self.offer(point)
        self._most_code_of_a_start = _MOST_CODE_OF_A_START
        return is_added

    def offer_again(self, point: Point) -> None:
        """Add a point that has had its trial."""
        if point not in self.points and (replayed := self._space.replay(point, 1)):
            self.points.append(point)
            self.candidates.append(as_candidate(replayed[1]))
            self.proposals.append(Proposal(point, self.candidates[-1], DESCENT, AGAIN))
            self.room -= 1

    def offer_settled(self, candidate: MeasureCandidate) -> bool:
        """Add another strategy's decisions, with our own postprocessing and limits."""
        return self.offer(self._space.settled(self._space.locate(candidate.sch.trace)))

    def _replay(self, point: Point, centre: Point | None) -> tuple[Point, Schedule] | None:
        replayed = super()._replay(point, centre)
        is_limited = not (centre and self._any_step)
        is_too_large = bool(replayed and is_limited and self._is_too_large(*replayed, centre))
        # It may yet be a step from another centre, or TVM may draw other values for it.
        if is_too_large or None in point.values:
            self._history.claimed.discard(point)
        self.repeated += is_too_large
        self.invalid += replayed is None
        return None if is_too_large else replayed

    def _add(self, point: Point, schedule: Schedule, centre: Point | None) -> bool:
        if not super()._add(point, schedule, centre):
            self.repeated += 1
            return False
        phase, move = (
            (DESCENT, self._space.describe(centre, point))
            if centre
            else (EXPLORATION, self._space.describe_start(point))
        )
        self.proposals.append(Proposal(point, self.candidates[-1], phase, move))
        return True

    def _is_too_large(self, point: Point, schedule: Schedule, centre: Point | None) -> bool:
        size = self._space.avoidable_code(point, schedule)
        if centre is None:
            return size > self._most_code_of_a_start
        if size <= _MOST_CODE_OF_A_STEP:
            return False
        # Another tuner's winner may be larger, and must still have neighbours.
        replayed = self._space.replay(centre, 1)
        inherited = self._space.avoidable_code(*replayed) if replayed else 0
        return inherited <= _MOST_CODE_OF_A_STEP or size > 2 * inherited
