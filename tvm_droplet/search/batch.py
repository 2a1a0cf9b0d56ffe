"""The core's batch, without what is slow to compile, and with each candidate's origin."""

from dataclasses import dataclass

import numpy as np
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate

from .core import batch as core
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
        settles: bool = True,
    ) -> None:
        """With `any_step`, a step of the descent is taken however slow it is to compile.

        One that `settles` takes only an explorer's decisions, with our postprocessing and limits.
        """
        super().__init__(size, space, history)
        self._rng, self._settles = rng, settles
        self.proposals: list[Proposal] = []
        self.invalid = self.repeated = 0
        self._any_step, self._most_code_of_a_start = any_step, _MOST_CODE_OF_A_START

    def offer(self, point: Point, centre: Point | None = None) -> bool:
        """With a `centre`, it is a step from there."""
        if point in self._history.claimed:
            self.repeated += 1
            return False
        replayed = self._replay(point, centre)
        return replayed is not None and self._propose(*replayed, centre)

    def offer_seed(self, point: Point) -> bool:
        """A start that has won elsewhere may be as large as a step."""
        self._most_code_of_a_start = _MOST_CODE_OF_A_STEP
        is_added = self.offer(point)
        self._most_code_of_a_start = _MOST_CODE_OF_A_START
        return is_added

    def offer_again(self, point: Point) -> None:
        """Add a point that has had its trial."""
        if point not in self.points and (replayed := self._space.replay(point, 1)):
            self.add(point, replayed[1])
            self.proposals.append(Proposal(point, self.candidates[-1], DESCENT, AGAIN))

    def offer_candidate(self, candidate: MeasureCandidate) -> bool:
        point = self._space.locate(candidate.sch.trace)
        if self._settles:
            return self.offer(self._space.settled(point))
        return self._propose(point, candidate.sch, None)

    def _replay(self, point: Point, centre: Point | None) -> tuple[Point, Schedule] | None:
        self._history.claimed.add(point)
        replayed = self._space.replay(point, int(self._rng.integers(1, 2**31 - 1)))
        is_limited = not (centre and self._any_step)
        is_too_large = bool(replayed and is_limited and self._is_too_large(*replayed, centre))
        # It may yet be a step from another centre, or TVM may draw other values for it.
        if is_too_large or None in point.values:
            self._history.claimed.discard(point)
        self.repeated += is_too_large
        self.invalid += replayed is None
        return None if is_too_large else replayed

    def _propose(self, point: Point, schedule: Schedule, centre: Point | None) -> bool:
        if not self._add_if_new(point, schedule):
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
