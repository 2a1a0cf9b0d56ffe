"""What a family's tiles mean to the hardware. This base knows nothing, and so rules out nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.axes import Axis, Choice, Tile, Values, divisors, prime_factors


class Fit:
    is_modelled = False

    def __init__(self, axes: Sequence[Axis], example: Values) -> None:
        self.tiles = {i: axis for i, axis in enumerate(axes) if isinstance(axis, Tile)}
        self.extents = {i: math.prod(example[i]) for i in self.tiles}
        self.spatial: list[list[int]] = []  # the spatial axes of each modelled block

    @property
    def promise(self) -> float:
        """The modelled efficiency of the best tiles."""
        return 1.0

    def efficiency(self, values: Values) -> float:
        """The modelled share of the peak."""
        return 1.0

    def features(self, values: Values) -> list[float]:
        return []

    def admits(self, values: Values) -> bool:
        """False for what is sure to be rejected, which spares a replay."""
        return True

    def settled(self, values: Values) -> Values:
        """With the decisions that follow from the tiles."""
        return values

    def after_move(self, old: Values, new: Values) -> Values | None:
        """`None` for a move that changes nothing or is not admitted."""
        return new if self.admits(new) else None

    def reshapes(self, values: Values) -> Iterator[Values]:
        """Changes of two tiles at once, each of which would be a loss alone."""
        return iter(())

    def draw_tiles(self, rng: np.random.Generator) -> dict[int, Any]:
        """Good tiles for the modelled blocks, by axis."""
        return {}

    def odds(self, axis: Choice, index: int) -> float:
        """How often a start should take this option."""
        return 1.0

    def innermost_options(self, index: int) -> list[int]:
        return [d for d in divisors(self.extents[index]) if d <= self.tiles[index].innermost_limit]

    def spread(self, index: int, innermost: int, rng: np.random.Generator) -> tuple[int, ...]:
        """Deal what `innermost` leaves of the extent to the outer levels."""
        if self.tiles[index].levels == 1:
            return (self.extents[index],)
        outer = [1] * (self.tiles[index].levels - 1)
        level, multiple = self.tiles[index].partition
        owed = multiple // math.gcd(multiple, innermost) if level < len(outer) else 1
        for prime in prime_factors(owed):
            outer[rng.integers(level, len(outer))] *= prime
        for prime in prime_factors(self.extents[index] // innermost // owed):
            outer[rng.integers(len(outer))] *= prime
        return (*outer, innermost)
