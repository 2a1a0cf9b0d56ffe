"""Bring the best schedule of one kernel to the sizes of a similar one."""

import math
from collections.abc import Sequence

from ..search.axes import with_changes
from ..search.core.axes import Factors, Values
from ..search.subspace import Subspace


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


def refitted(subspace: Subspace, values: Values, tiles: Sequence[Factors]) -> Values:
    """`values` with another kernel's tiles, brought to this one's extents."""
    changes = {
        i: subspace.tiles[i].refit(tiles[j], subspace.extents[i], subspace.tiles[i].innermost_limit)
        for i, j in _paired(subspace, tiles).items()
    }
    return with_changes(values, changes)


def _paired(subspace: Subspace, tiles: Sequence[Factors]) -> dict[int, int]:
    """Loops with as many levels are alike, spatial or reduced. They pair from the innermost."""
    pairs: dict[int, int] = {}
    for levels in {len(tile) for tile in tiles}:
        ours = [i for i, axis in subspace.tiles.items() if axis.levels == levels]
        theirs = [j for j, tile in enumerate(tiles) if len(tile) == levels]
        pairs.update(zip(reversed(ours), reversed(theirs), strict=False))
    return pairs
