"""The time that MetaSchedule's database ranks by."""

import statistics
from typing import Any


def mean_secs(timed: Any) -> float:
    """Of a tuning record or a runner's result."""
    return statistics.fmean(float(sample) for sample in timed.run_secs)
