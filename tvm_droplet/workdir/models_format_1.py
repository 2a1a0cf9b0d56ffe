"""Read the sites of ``droplet_models.json`` in format 1, which were English phrases."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ..graph.choices import Decision, SiteKey

# A formula such as ``max(n0,1)`` has no spaces, and its ``x`` separates no sizes.
_BETWEEN_SIZES = re.compile(r"(?<!ma)x")


def by_key(
    chosen: Mapping[str, str], tried: Mapping[str, list[str]]
) -> tuple[dict[SiteKey, str], dict[SiteKey, list[str]]]:
    """The same two tables, by their sites' keys.

    A key has no kernel's name, so several phrases may share it. If they chose differently, it gets
    no entry, and the descent times it again.
    """
    phrases_of: dict[SiteKey, list[str]] = defaultdict(list)
    for phrase in {**chosen, **tried}:
        phrases_of[_site_key(phrase)].append(phrase)
    new_chosen, new_tried = {}, {}
    for key, (first, *others) in phrases_of.items():
        if any(chosen.get(other) != chosen.get(first) for other in others):
            continue
        if first in chosen:
            new_chosen[key] = chosen[first]
        if first in tried:
            new_tried[key] = tried[first]
    return new_chosen, new_tried


def _site_key(phrase: str) -> SiteKey:
    """Raises a `ValueError` for one that no release wrote."""
    name, _, subject = phrase.partition(" of ")
    decision, words = Decision(name), subject.split()
    if decision is Decision.SCHEDULE:  # KERNEL beside RECORD
        return SiteKey(decision, digests=tuple(words[::2]))
    if decision is Decision.ALGORITHM:  # INPUT by WEIGHTS to OUTPUT, with "bytes" for some inputs
        shapes = [word for word in words[::2] if word != "bytes"]
    elif decision is Decision.FUSION:  # NAME SHAPE and NAME SHAPE
        shapes = words[1::3]
    elif decision is Decision.THREADS:  # NAME on SHAPE, SHAPE, ...
        shapes = subject.rpartition(" on ")[2].split(", ")
    else:
        shapes = words
    return SiteKey(decision, tuple(map(_sizes, shapes)))


def _sizes(shape: str) -> tuple[int | str, ...]:
    sizes = [] if shape == "scalar" else _BETWEEN_SIZES.split(shape)
    return tuple(int(size) if size.isdigit() else size for size in sizes)
