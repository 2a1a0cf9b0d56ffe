"""The sketches that have the same axes, so that one point's values fit them all."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .axes import NamedAxis, NamedChoice, NamedLocation, directions, with_changes
from .core.axes import INLINE, ROOT, Factors, Tile, Values, divisors, prime_factors, single_moves


class Subspace:
    """It knows no hardware, and so rules out nothing. Its subclasses in `starts` do."""

    def __init__(self, axes: Sequence[NamedAxis], example: Values) -> None:
        self.axes, self.example = list(axes), example
        self.sketches: list[int] = []
        self.tiles = {i: axis for i, axis in enumerate(axes) if isinstance(axis, Tile)}
        self.extents = {i: math.prod(example[i]) for i in self.tiles}
        self.modelled: list[Any] = []  # the hardware's model of each tiled block that it covers

    def moves(
        self, values: Values, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Values]:
        """Change one axis."""
        axes = [
            replace(axis, valid=locations.get(i, ())) if isinstance(axis, NamedLocation) else axis
            for i, axis in enumerate(self.axes)
        ]
        for moved in single_moves(axes, values, stride):
            if kept := self.after_move(values, moved):
                yield kept

    def paired_moves(self, values: Values) -> Iterator[Values]:
        """Change two axes at once, where either change alone would be a loss."""
        return iter(())

    def combined(self, base: Values, first: Values, second: Values) -> Values:
        """`second`, with the changes that `first` has made to `base`."""
        triples = zip(base, first, second, strict=True)
        return self.settled(tuple(other if one == old else one for old, one, other in triples))

    def describe(self, old: Values, new: Values) -> list[str]:
        return [
            axis.describe(a, b) for axis, a, b in zip(self.axes, old, new, strict=True) if a != b
        ]

    def kinds(self, old: Values, new: Values) -> list[str]:
        """The same changes, in words that fit any kernel with such axes."""
        kinds, inner_tiles = [], Counter[int]()
        for axis, a, b in reversed(list(zip(self.axes, old, new, strict=True))):
            if isinstance(axis, Tile):
                inner_tiles[axis.levels] += 1
                kinds += [f"tile {inner_tiles[axis.levels]}: {directions(a, b)}"] * (a != b)
            elif a != b:
                kinds.append(axis.kind_of(a, b))
        return kinds

    def after_move(self, old: Values, new: Values) -> Values | None:
        """`None` for a move that changes nothing or is sure to be rejected."""
        return new

    def settled(self, values: Values) -> Values:
        """With the decisions that follow from the tiles."""
        return values

    def efficiency(self, values: Values) -> float:
        """The modelled share of the peak."""
        return 1.0

    def best_efficiency(self) -> float:
        return 1.0

    def could_unroll_less(self, values: Values) -> bool:
        return any(
            axis.options[value] > min(axis.options[other] for other in axis.possible)
            for axis, value in zip(self.axes, values, strict=True)
            if isinstance(axis, NamedChoice) and axis.name == "unroll"
        )

    def basin(self, values: Values) -> Hashable:
        """Descents from points with the same innermost tiles tend to end in the same place."""
        axes = [i for block in self.modelled for i in block.spatial] or self.tiles
        return tuple(values[i][-1] for i in axes)

    def fitted(self, rng: np.random.Generator) -> Values:
        """A random point whose tiles suit the hardware."""
        changes: dict[int, Factors | int] = {}
        for block in self.modelled:
            changes.update(self._draw_tiles(block, rng))
        outer_loops = max((2 * len(block.spatial) for block in self.modelled), default=4)
        for index, axis in enumerate(self.axes):
            if isinstance(axis, NamedChoice):
                is_unroll = axis.name == "unroll"
                options = [axis.options[option] for option in axis.possible]
                odds = np.array([self._odds_of_unroll(n) if is_unroll else 1.0 for n in options])
                changes[index] = int(rng.choice(axis.possible, p=odds / odds.sum()))
            elif isinstance(axis, NamedLocation):
                # Deep inside its consumer, a block would be computed again and again.
                changes[index] = (
                    ROOT if rng.random() < 0.5 else int(rng.integers(INLINE, outer_loops))
                )
            elif isinstance(axis, Tile) and index not in changes and self.extents[index] > 0:
                size = int(rng.choice(self._innermost_options(index)))
                changes[index] = self._spread(index, size, rng)
        return self.settled(with_changes(self.example, changes))

    def _draw_tiles(self, block: Any, rng: np.random.Generator) -> dict[int, Factors]:
        """Good tiles for a modelled block, by axis."""
        raise NotImplementedError

    def _odds_of_unroll(self, limit: int) -> float:
        return 1.0

    def _innermost_options(self, index: int) -> list[int]:
        return [d for d in divisors(self.extents[index]) if d <= self.tiles[index].innermost_limit]

    def _spread(self, index: int, innermost: int, rng: np.random.Generator) -> tuple[int, ...]:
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
