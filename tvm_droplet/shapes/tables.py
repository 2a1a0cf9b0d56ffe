"""Ranges are finite, so what algebra cannot settle about a formula, trying every size can."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from ..runtime.dimensions import OPERATORS, Formula, evaluate

#: For each of a formula's variables, by name, the values that it takes.
Domain = tuple[tuple[str, range], ...]

_MOST_CELLS = 1 << 22
_GLANCE = 7  # values of each variable, which refute most false claims
_FINEST_SLOPE = 1 << 12  # the largest denominator
_IN_NUMPY: Mapping[str, object] = {**OPERATORS, "min": np.minimum, "max": np.maximum}


def table_of(formula: Formula, domain: Domain) -> np.ndarray | None:
    """Its values, with an axis for each variable. `None` if they are too many."""
    if math.prod(len(values) for _, values in domain) > _MOST_CELLS:
        return None
    axes = np.ix_(*(np.arange(x.start, x.stop, x.step) for _, x in domain))
    with np.errstate(divide="ignore"):  # that gives 0, as in a library
        table = evaluate(formula, dict(zip(dict(domain), axes, strict=True)), _IN_NUMPY)
    return np.broadcast_to(table, [len(values) for _, values in domain])


@functools.lru_cache(1 << 12)
def is_never_negative(formula: Formula, domain: Domain) -> bool:
    """False also where the sizes are too many to try."""
    few = tuple((name, values[:: len(values) // _GLANCE + 1]) for name, values in domain)
    tables = (table_of(formula, own) for own in (few, domain))
    return all(table is not None and table.min() >= 0 for table in tables)


def staircase(xs: np.ndarray, ys: np.ndarray) -> tuple[int, int, int] | None:
    """The simplest a, b and c with ``(a * x + b) // c == y`` for all pairs. The xs go up."""
    slope = (ys[-1] - ys[0]) / max(xs[-1] - xs[0], 1)
    for c in range(1, min(xs[-1] - xs[0] + 2, _FINEST_SLOPE)):
        for a in math.floor(slope * c), math.ceil(slope * c):
            least_offsets = c * ys - a * xs
            if np.ptp(least_offsets) < c:
                # Nearest to 0, so that equal sizes get equal formulas.
                return a, int(np.clip(0, least_offsets.max(), least_offsets.min() + c - 1)), c
    return None
