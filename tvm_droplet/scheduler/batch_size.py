"""How many trials the next batch may have."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .arm import Arm

_SMALLEST_BATCH = 8


@dataclass
class BatchSizer:
    """A scheduler cannot size batches, so it writes `trials` here for the strategies to read."""

    builders: int
    servers: Callable[[], int] = lambda: 0
    trials: int = 0

    @property
    def workers(self) -> int:
        """The fewest candidates that keep every builder and every server busy."""
        return self.builders * max(math.ceil(2 * self.servers() / self.builders), 1)

    @property
    def full_batch(self) -> int:
        return max(_SMALLEST_BATCH, 2 * self.workers)

    def plan(
        self, arm: Arm, *, uncovered: int, trials_left: int, secs_left: float, slot_secs: float
    ) -> None:
        size = float(self.full_batch)
        if arm.secs and arm.trials:
            secs_per_trial = arm.secs / arm.trials
            size = min(size, max(self.workers, slot_secs / secs_per_trial))
            size = min(size, secs_left / secs_per_trial)
        if uncovered > 1:
            # Leave some for every task. A round of builds takes about a second.
            rounds = min(secs_left / (2 * uncovered), self.full_batch / self.workers / 2)
            size = min(size, max(rounds, 1) * self.workers, trials_left // uncovered)
        if size > self.workers:
            size = math.floor(size / self.workers) * self.workers  # no builder idles
        self.trials = max(1, min(int(size), trials_left))
