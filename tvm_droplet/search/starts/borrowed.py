"""Starts borrowed from the best schedules of similar tasks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
from tvm.s_tir import Trace

from ..history import tiles_of
from ..space import Point, Space

_NEAREST = 3


def borrowed_starts(
    space: Space, traces: Iterable[Trace], rng: np.random.Generator
) -> Iterator[Point]:
    """Refit the tiles of those of other tasks' best `traces` whose loops are most like ours."""
    tilings = list(map(tiles_of, traces))
    matches = []
    for family in dict.fromkeys(map(space.family, space.design_sketches)):
        levels, extents = [axis.levels for axis in family.tiles.values()], family.extents.values()
        for tiles in tilings:
            theirs = [math.prod(tile) for tile in tiles]
            if tiles and list(map(len, tiles)) == levels and min(*theirs, *extents) > 0:
                distance = sum(abs(math.log(a / b)) for a, b in zip(theirs, extents, strict=True))
                matches.append((distance, family, tiles))
    for _, family, tiles in sorted(matches, key=lambda match: match[0])[:_NEAREST]:
        yield Point(int(rng.choice(family.sketches)), family.refitted(family.fitted(rng), tiles))
