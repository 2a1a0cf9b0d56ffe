"""The mixtures of arithmetics that were tried, as a user can choose among them."""

import math
from collections import Counter
from typing import NamedTuple

from ..experience.mixtures import Mixtures
from ..search.mixtures import needed_tolerance


class Offer(NamedTuple):
    error: float  # the largest on the search's examples
    tolerance: float  # the least that gives it
    secs: float
    layers: Counter[str]  # by their arithmetic
    is_best: bool  # for some tolerance


def offers_in(record: Mixtures) -> list[Offer]:
    """The most exact first."""
    offers, least = [], record.secs
    for point in sorted(record.points, key=lambda point: needed_tolerance(point.errors)):
        tolerance, secs = _rounded_up(needed_tolerance(point.errors)), record.secs_of(point.mixture)
        is_best = secs < least and tolerance < 1
        least, layers = secs if is_best else least, Counter(point.mixture.values())
        offers.append(Offer(max(point.errors), tolerance, secs, layers, is_best))
    return offers


def _rounded_up(number: float) -> float:
    """To three digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 2)
    return float(f"{math.ceil(number / unit) * unit:.3g}")
