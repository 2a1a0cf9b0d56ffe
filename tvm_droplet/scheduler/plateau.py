"""Whether more tuning of a model's layers is still likely to help."""

from dataclasses import dataclass, field

_LEAST_SECS = 20.0
_WINDOW = 1 / 3  # of the time so far
_LEAST_GAIN = 0.005


@dataclass
class Plateau:
    """It is reached when the last third of the time has gained less than half a percent."""

    _secs: float = 0.0
    _gains: list[tuple[float, float]] = field(default_factory=list)  # when, and how much

    def record(self, secs: float, gain: float) -> None:
        """`gain` is the share of the model's latency that a heat has saved."""
        self._secs += secs
        self._gains.append((self._secs, gain))

    @property
    def is_reached(self) -> bool:
        start = self._secs - max(_WINDOW * self._secs, _LEAST_SECS)
        return start > 0 and sum(gain for when, gain in self._gains if when > start) < _LEAST_GAIN
