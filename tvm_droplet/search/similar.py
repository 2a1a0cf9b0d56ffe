"""Starts borrowed from the best schedules of similar tasks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .history import samples_of, tiles_of
from .space import Point, Space

_NEAREST = 3


def borrowed_starts(
    space: Space, records: Iterable[Any], rng: np.random.Generator
) -> Iterator[Point]:
    """Refit the best tiles of the tasks whose loops are most like ours.

    `records` are those of other tasks, fastest first.
    """
    best: dict[Any, Any] = {}
    for record in records:
        if record.workload not in best and samples_of(record.run_secs):
            best[record.workload] = record.trace
    matches = []
    for family in dict.fromkeys(map(space.family, space.design_sketches)):
        levels, extents = [axis.levels for axis in family.tiles.values()], family.extents.values()
        for tiles in map(tiles_of, best.values()):
            theirs = [math.prod(tile) for tile in tiles]
            if tiles and list(map(len, tiles)) == levels and min(*theirs, *extents) > 0:
                distance = sum(abs(math.log(a / b)) for a, b in zip(theirs, extents, strict=True))
                matches.append((distance, family, tiles))
    for _, family, tiles in sorted(matches, key=lambda match: match[0])[:_NEAREST]:
        yield Point(int(rng.choice(family.sketches)), family.refitted(family.fitted(rng), tiles))
