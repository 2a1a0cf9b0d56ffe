"""Bring the best schedule of one kernel to the sizes of a similar one."""

import math
from collections.abc import Sequence

import numpy as np

from .axes import NamedAxis, Parallelism, with_changes
from .core.axes import Choice, Factors, Values
from .subspace import Subspace


def distance(subspace: Subspace, tiles: Sequence[Factors]) -> float:
    """How unlike another kernel's tiled loops are to the subspace's."""
    ours, theirs = subspace.extents, [math.prod(tile) for tile in tiles]
    pairs = _paired(subspace, tiles)
    if not pairs or min(*theirs, *ours.values()) < 1:
        return math.inf
    # A loop without a partner is set against one of a single step.
    gaps = [ours[i] / (theirs[pairs[i]] if i in pairs else 1) for i in ours]
    gaps += [extent for j, extent in enumerate(theirs) if j not in pairs.values()]
    return sum(abs(math.log(gap)) for gap in gaps)


def like_theirs(subspace: Subspace, theirs: Values) -> Values:
    """Another kernel's decisions where they fit, with its tiles brought to this one's extents."""
    tiles = [value for value in theirs if isinstance(value, tuple)]
    changes: dict[int, object] = {
        i: subspace.tiles[i].refit(tiles[j], subspace.extents[i], subspace.tiles[i].innermost_limit)
        for i, j in _paired(subspace, tiles).items()
        if min(subspace.extents[i], *tiles[j]) > 0
    }
    ours = [i for i in range(len(subspace.axes)) if i not in subspace.tiles]
    others = [value for value in theirs if not isinstance(value, tuple)]
    # Without the same number of them, there is no telling which is which.
    for index, value in zip(ours, others, strict=True) if len(ours) == len(others) else ():
        if _takes(subspace.axes[index], value):
            changes[index] = value
    return with_changes(subspace.fitted(np.random.default_rng(0)), changes)


def _takes(axis: NamedAxis, value: int) -> bool:
    if isinstance(axis, Choice):
        return value in axis.possible
    return value > 0 if isinstance(axis, Parallelism) else True


def _paired(subspace: Subspace, tiles: Sequence[Factors]) -> dict[int, int]:
    """Loops with as many levels are alike, spatial or reduced. They pair from the innermost."""
    pairs: dict[int, int] = {}
    for levels in {len(tile) for tile in tiles}:
        ours = [i for i, axis in subspace.tiles.items() if axis.levels == levels]
        theirs = [j for j, tile in enumerate(tiles) if len(tile) == levels]
        pairs.update(zip(reversed(ours), reversed(theirs), strict=False))
    return pairs
