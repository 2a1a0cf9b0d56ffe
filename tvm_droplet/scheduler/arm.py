"""One task as the bandit sees it."""

import math
from dataclasses import dataclass, field

_REAL_GAIN = 0.99  # anything less does not renew a task's patience


@dataclass
class Arm:
    calls: float  # in one run of the model
    flop: float
    latency: float = math.inf  # the best so far
    clock_secs: float | None = None  # by the clock, where stored times are on another scale
    secs: float = 0.0  # of tuning
    trials: int = 0
    slots: int = 0
    trials_without_gain: int = 0
    closed: bool = False  # it has nothing left to try
    curve: list[tuple[float, float]] = field(default_factory=list)  # (secs, latency) by batch
    _latency_at_gain: float = math.inf

    @property
    def is_covered(self) -> bool:
        return self.latency < math.inf

    @property
    def call_secs(self) -> float:
        return self.clock_secs or self.latency

    @property
    def cost(self) -> float:
        """Its part of the model's latency."""
        return self.calls * self.call_secs

    def record(self, secs: float, trials: int, latency: float) -> None:
        """Account for a batch; `latency` is its best, or infinite if it all failed."""
        self.secs += secs
        self.trials += trials
        self.trials_without_gain += trials
        self.latency = min(self.latency, latency)
        if self.latency < _REAL_GAIN * self._latency_at_gain:
            self._latency_at_gain, self.trials_without_gain = self.latency, 0
        if self.is_covered:
            self.curve.append((self.secs, self.latency))
