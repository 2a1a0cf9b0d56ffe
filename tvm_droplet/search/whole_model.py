"""The descent's neighbours one level up, where a point is a model's choices.

One probe changes every site of a kind at once. Its kernels' times inside the model tell which of
the changes helped, and these together are the next step.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from .core.significance import is_faster

Key = TypeVar("Key")  # of a site
_LEAST_GAIN = 0.01  # in the kernels that a change touches
_PROMISING = 0.1  # a level that only selects; the step's own test comes later


def helpful(
    origins: Mapping[Key, Collection[str]],
    nodes: Sequence[Sequence[Collection[str]]],
    secs: Sequence[np.ndarray],
) -> list[Key]:
    """The sites whose part of the model is faster in the probe.

    `origins` has the nodes at each changed site. The other two have an entry for the centre and
    one for the probe: the nodes of each kernel, and its time in each round.
    """
    parts = _connected([*origins.values(), *nodes[0], *nodes[1]])
    found = []
    for part in parts:
        sites = [site for site, own in origins.items() if not part.isdisjoint(own)]
        before, after = (
            times[:, [not part.isdisjoint(own) for own in kernels]].sum(axis=1)
            for kernels, times in zip(nodes, secs, strict=True)
        )
        if sites and before.all() and gains(after / before / (1 - _LEAST_GAIN), _PROMISING):
            found += sites
    return found


def gains(ratios: np.ndarray, pvalue: float) -> bool:
    return is_faster(without_spikes(ratios), (1.0, 1.0), pvalue)


def without_spikes(ratios: np.ndarray) -> list[float]:
    """Another tenant may stall either side of a round."""
    return list(np.clip(ratios, *np.quantile(ratios, [0.15, 0.85])))


def _connected(groups: Iterable[Collection[str]]) -> list[set[str]]:
    parts: list[set[str]] = []
    for group in filter(None, groups):
        touched = [part for part in parts if not part.isdisjoint(group)]
        parts = [*(part for part in parts if part.isdisjoint(group)), set(group).union(*touched)]
    return parts
