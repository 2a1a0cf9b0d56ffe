"""What is believed of a move's gain, which is the logarithm of its speed-up."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NORMAL = statistics.NormalDist()
_TRIMMED = 0.2  # at each end; another tenant may stall either side of a pair
_TYPICAL_SPREAD = 0.05  # of one pair's gain; it counts as one more, for a few may agree by chance
_LEAST_ERROR = 0.002


class Belief(NamedTuple):
    """A normal distribution."""

    gain: float
    error: float

    @staticmethod
    def from_pairs(gains: Sequence[float]) -> "Belief":
        """From readings in turns: their trimmed mean, and its standard error (Tukey's)."""
        count, cut = len(gains), int(_TRIMMED * len(gains))
        kept = sorted(gains)[cut : count - cut]
        pulled_in = [kept[0]] * cut + kept + [kept[-1]] * cut
        squares = count * statistics.pvariance(pulled_in) + _TYPICAL_SPREAD**2
        error = math.sqrt(squares) / len(kept)
        return Belief(statistics.fmean(kept), max(error, _LEAST_ERROR))

    @staticmethod
    def pooled(beliefs: Iterable["Belief"]) -> "Belief":
        """From independent evidence about one gain."""
        weighted = [(belief.gain, belief.error**-2) for belief in beliefs]
        total = sum(weight for _, weight in weighted)
        return Belief(sum(gain * weight for gain, weight in weighted) / total, total**-0.5)

    def widened(self, spread: float) -> "Belief":
        return Belief(self.gain, math.hypot(self.error, spread))

    def is_above(self, least: float, errors: float) -> bool:
        return self.gain > least and self.gain > errors * self.error

    @property
    def promise(self) -> float:
        """The gain to be expected from finding out, and moving only if it pays."""
        z = self.gain / self.error
        return self.gain * _NORMAL.cdf(z) + self.error * _NORMAL.pdf(z)
