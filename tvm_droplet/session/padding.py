"""Run a padded batch as a few batches of similar lengths, each cut off after its longest row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .plan import Padding

#: A call reads all the weights once, which takes about as long as working on so many positions.
_CALL_POSITIONS = 32


def run_without_padding(
    run: Callable[[Mapping[str, Any]], list[np.ndarray]], feeds: Mapping[str, Any], padding: Padding
) -> list[np.ndarray] | None:
    """`None` if there is nothing to leave out, or if the inputs are not as `padding` has them."""
    mask = feeds[padding.mask]
    if not all(isinstance(x, np.ndarray) for x in feeds.values()) or not is_mask(mask):
        return None
    if mask.all() or any(x.shape[:1] != mask.shape[:1] for x in feeds.values()):
        return None
    if any(feeds[name].shape[:2] != mask.shape for name in padding.along):
        return None
    lengths = mask.shape[1] - (mask[:, ::-1] != 0).argmax(axis=1)
    groups, results = groups_of(lengths.tolist()), []
    for rows in groups:
        part = {name: array[rows] for name, array in feeds.items()}
        results.append(run(part | {x: part[x][:, : lengths[rows].max()] for x in padding.along}))
    places = np.argsort(np.concatenate(groups))
    return [np.concatenate(parts)[places] for parts in zip(*results, strict=True)]


def is_mask(array: np.ndarray) -> bool:
    """Rows of ones and zeros, each of which begins with a one."""
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
        return False
    return bool(array[:, 0].all() and ((array == 0) | (array == 1)).all())


def groups_of(lengths: Sequence[int], call_cost: int = _CALL_POSITIONS) -> list[list[int]]:
    """The rows of each batch, so that their positions and their calls cost the least together."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    # Rows of one length stay together, so a batch ends only where the next row is longer.
    ends = [n for n in range(1, len(order)) if lengths[order[n - 1]] < lengths[order[n]]]
    best = {0: (0, 0)}  # for so many of the shortest rows: their cost, and their last batch's start
    for end in [*ends, len(order)]:
        width = lengths[order[end - 1]]
        best[end] = min(
            (cost + call_cost + (end - start) * width, start) for start, (cost, _) in best.items()
        )
    groups, end = [], len(order)
    while end:
        start = best[end][1]
        groups.append(order[start:end])
        end = start
    return groups
