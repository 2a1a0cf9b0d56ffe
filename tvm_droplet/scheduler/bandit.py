"""Which task gets the next batch. It has no clock: it is told what each batch cost."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .arm import Arm
from .belief import Belief
from .selection import Rule

_MOST_HEADROOM = 2.5
_HALVING_TRIALS = 32
_PEAK_MARGIN = 1.15  # over the best FLOP/s of any task, which stands in for the machine's peak


@dataclass
class Bandit:
    arms: Sequence[Arm]
    rule: Rule
    slot_secs: float
    patience: int  # the trials without a gain after which a task leaves the pool
    persist: bool  # whether to go on with the heaviest tasks once all have left it
    seed: int

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)
        self._improvements: dict[int, tuple[int, float]] = {}  # with the curve's length then
        self._peak = 0.0
        self._current: int | None = None
        self._slot_end = 0.0

    def uncovered(self) -> list[int]:
        """The tasks without a schedule, or with only another tuner's."""
        return [
            i
            for i, arm in enumerate(self.arms)
            if not (arm.closed or (arm.is_covered and arm.trials))
        ]

    def choose(self, busy: Collection[int] = ()) -> int | None:
        """The next task among those that are not `busy` with a batch."""
        if uncovered := [i for i in self.uncovered() if i not in busy]:
            # The heaviest first, but a task whose trials fail waits for the others' first try.
            self._current = None
            task = min(uncovered, key=lambda i: (self.arms[i].slots, -self._work(i)))
            self.arms[task].slots += 1
            return task
        open_arms = {i: arm for i, arm in enumerate(self.arms) if not (arm.closed or i in busy)}
        pool = {i: arm for i, arm in open_arms.items() if arm.trials_without_gain < self.patience}
        if self._current in pool and pool[self._current].secs < self._slot_end:
            return self._current
        if len(pool) > 1:
            self._peak = max(arm.flop / arm.call_secs for arm in self.arms)
            task = self.rule(pool, self, self._rng)
        elif pool:
            (task,) = pool
        elif open_arms and self.persist:
            task = max(
                open_arms, key=lambda i: self.arms[i].cost / self.arms[i].trials_without_gain
            )
        else:
            return None
        self._current, self._slot_end = task, self.arms[task].secs + self.slot_secs
        self.arms[task].slots += 1
        return task

    def expected(self, task: int) -> float:
        arm, gap, jumps = self.arms[task], self._gap(task), self._jumps(task)
        return arm.cost * (gap if jumps >= gap else min(jumps + self._improvement(task), gap))

    def at_most(self, task: int) -> float:
        return (
            self.expected(task)
            if self._is_sampled(task)
            else self.arms[task].cost * self._gap(task)
        )

    def _jumps(self, task: int) -> float:
        # A flat curve promises nothing, and yet most gains are jumps from one. They are taken to
        # close the gap at a rate that falls with the time spent, and with the stretch's length.
        arm = self.arms[task]
        jumps = self._gap(task) * math.log1p(self.slot_secs / max(arm.secs, 1e-3))
        return jumps / (1 + arm.trials_without_gain / _HALVING_TRIALS)

    def _improvement(self, task: int) -> float:
        if not self._is_sampled(task):
            secs, latencies = zip(*self.arms[task].curve, strict=True)
            belief = Belief(secs, [1 / x for x in latencies], self._headroom(task), self._rng)
            self._improvements[task] = len(secs), belief.expected_improvement(self.slot_secs)
        return self._improvements[task][1]

    def _is_sampled(self, task: int) -> bool:
        return self._improvements.get(task, (None,))[0] == len(self.arms[task].curve)

    def _gap(self, task: int) -> float:
        """The share of its latency that a task would lose at the peak."""
        return 1 - 1 / self._headroom(task)

    def _headroom(self, task: int) -> float:
        arm = self.arms[task]
        return min(_PEAK_MARGIN * self._peak * arm.call_secs / arm.flop, _MOST_HEADROOM)

    def _work(self, task: int) -> float:
        return self.arms[task].calls * self.arms[task].flop
