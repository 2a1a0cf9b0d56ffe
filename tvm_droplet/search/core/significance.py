"""Whether one kernel is really faster than another."""

import math
import statistics
from collections.abc import Sequence

# The relative standard deviation taken for a kernel that was timed once. At p = 0.05, one such
# kernel then has to beat another by about 3%.
ASSUMED_NOISE = 0.013


def is_faster(challenger: Sequence[float], incumbent: Sequence[float], pvalue: float) -> bool:
    """A one-sided Welch t-test. A single sample has `ASSUMED_NOISE`, taken as known."""
    from scipy import special  # scipy.stats would take a second to import

    gain = statistics.fmean(incumbent) - statistics.fmean(challenger)
    if gain <= 0:
        return False
    sides = [_variance_of_mean(challenger), _variance_of_mean(incumbent)]
    variance = sum(part for part, _ in sides)
    if variance == 0:
        return True
    inverse_freedom = sum((part / variance) ** 2 / freedom for part, freedom in sides)
    freedom = 1 / max(inverse_freedom, 1e-9)
    return bool(special.stdtr(freedom, -gain / math.sqrt(variance)) <= pvalue)


def _variance_of_mean(samples: Sequence[float]) -> tuple[float, float]:
    """With its degrees of freedom."""
    if len(samples) == 1:
        return (ASSUMED_NOISE * samples[0]) ** 2, math.inf
    return statistics.variance(samples) / len(samples), len(samples) - 1
