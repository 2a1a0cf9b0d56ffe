"""What a run may spend."""

import math
import time
from dataclasses import dataclass

from ..errors import require_count, require_seconds

_DEFAULT_SECS = 60.0
_TRIALS_PER_CORE_SEC = 2.0  # only to size exploration
_EXPLORED_SHARE, _FEWEST_EXPLORED, _MOST_EXPLORED = 0.1, 8, 48


@dataclass(frozen=True)
class Budget:
    start: float  # on the monotonic clock
    secs: float
    trials: int | None
    trials_per_task: float = math.inf

    @staticmethod
    def from_now(
        time_limit: float | None, trials: int | None, trials_per_task: int | None = None
    ) -> "Budget":
        trials = require_count("trials", trials, minimum=0)
        each = require_count("trials_per_task", trials_per_task) or math.inf
        if time_limit is None:
            secs = _DEFAULT_SECS if trials is None else math.inf
        else:
            secs = require_seconds("time_limit", time_limit)
        return Budget(time.monotonic(), secs, trials, each)

    @property
    def deadline(self) -> float:
        return self.start + self.secs

    def explore_trials(self, tasks: int, cores: int, batch_size: int) -> int:
        """K: a share of the trials that a task can expect, in whole batches if it fills one."""
        expected = min(self.secs * cores * _TRIALS_PER_CORE_SEC, self.trials or math.inf) / tasks
        expected = min(expected, self.trials_per_task)
        wanted = max(_EXPLORED_SHARE * expected, min(_FEWEST_EXPLORED, expected / 2), 1)
        step = batch_size if wanted >= batch_size else 1
        return max(round(min(wanted, _MOST_EXPLORED) / step), 1) * step
