"""The geometry that sketches with the same axes share: neighbours, features and fitted starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .axes import INLINE, ROOT, Axis, Choice, Location, Tile, divisors, prime_factors
from .register_tile import LoopRole, RegisterTile, VectorUnit

Values = tuple[Any, ...]  # one for each axis

_SHARPNESS = 8  # how strongly starts favour the register tiles that the model likes
_DEEP = 64  # reduction steps that make storing the accumulators cheap


class Family:
    def __init__(
        self,
        axes: Sequence[Axis],
        roles: Mapping[int, LoopRole],
        example: Values,
        unit: VectorUnit | None,
    ) -> None:
        self.axes = list(axes)
        self.example = example
        self.sketches: list[int] = []
        self.tiles = {i: axis for i, axis in enumerate(axes) if isinstance(axis, Tile)}
        self.extents = {i: math.prod(example[i]) for i in self.tiles}
        self._blocks: list[RegisterTile] = []
        self._shapes: dict[RegisterTile, tuple[list[dict[int, int]], np.ndarray]] = {}
        for block in dict.fromkeys(role.block for role in roles.values()):
            loops = {i: role for i, role in roles.items() if role.block == block}
            tiled = all(self.extents[i] > 0 and self.tiles[i].levels > 1 for i in loops)
            if unit and tiled and not all(role.is_reduction for role in loops.values()):
                self._blocks.append(RegisterTile(loops, self.extents, unit))

    @property
    def can_fit(self) -> bool:
        return bool(self._blocks)

    def moves(
        self, values: Values, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Values]:
        """Change one axis."""
        for index, axis in enumerate(self.axes):
            if isinstance(axis, Location):
                others: Iterator[Any] = axis.moves(values[index], stride, locations.get(index, ()))
            else:
                others = axis.moves(values[index], stride)
            yield from (_with(values, {index: other}) for other in others)

    def reshapes(self, values: Values) -> Iterator[Values]:
        """Change two sides of a register tile at once: alone, either step would spill or idle."""
        floor = 0.85 * self.efficiency(values)
        for block in self._blocks:
            steps = {i: self._innermost_steps(i, values[i]) for i in block.spatial}
            for first, second in itertools.combinations(block.spatial, 2):
                for one, other in itertools.product(steps[first], steps[second]):
                    reshaped = _with(values, {first: one, second: other})
                    if self.efficiency(reshaped) >= floor:
                        yield reshaped

    def basin(self, values: Values) -> tuple[Any, ...]:
        """Descents from points with the same innermost tiles tend to end in the same place."""
        axes = [i for block in self._blocks for i in block.spatial] or self.tiles
        return tuple(values[i][-1] for i in axes)

    def efficiency(self, values: Values) -> float:
        """The modelled share of the peak; 1 where nothing is modelled."""
        share = 1.0
        for block in self._blocks:
            sizes = {i: values[i][-1] for i in block.spatial}
            depth = math.prod(values[i][-1] for i in block.reductions)
            share *= block.efficiency(sizes, depth)
            share *= block.unit.balance(math.prod(math.prod(values[i][:2]) for i in block.spatial))
        return share

    def features(self, values: Values) -> list[float]:
        """A place for the point, such that near points are about as fast."""
        place = [
            x for axis, value in zip(self.axes, values, strict=True) for x in axis.features(value)
        ]
        for block in self._blocks:
            place.append(2 * block.unit.balance(math.prod(values[i][0] for i in block.spatial)))
        return [*place, 3 * self.efficiency(values)]

    def fitted(self, rng: np.random.Generator) -> Values:
        """A random point whose tiles suit the vector unit and the cores."""
        changes: dict[int, Any] = {}
        for block in self._blocks:
            changes |= self._fitted_tiles(block, rng)
        outer_loops = max((2 * len(block.spatial) for block in self._blocks), default=4)
        for index, axis in enumerate(self.axes):
            if isinstance(axis, Choice):
                # Accumulators only stay in registers if their loops are unrolled.
                unrolled = [i for i in axis.possible if axis.name != "unroll" or axis.options[i]]
                changes[index] = int(rng.choice(unrolled or axis.possible))
            elif isinstance(axis, Location):
                # Deep inside its consumer, a block would be computed again and again.
                changes[index] = (
                    ROOT if rng.random() < 0.5 else int(rng.integers(INLINE, outer_loops))
                )
            elif isinstance(axis, Tile) and index not in changes and self.extents[index] > 0:
                size = int(rng.choice(self._innermost_options(index)))
                changes[index] = self._spread(index, size, rng)
        return _with(self.example, changes)

    def refitted(self, values: Values, tiles: Sequence[tuple[int, ...]]) -> Values:
        """`values` with another kernel's tiles, brought to this one's extents."""
        changes = {
            i: axis.refit(factors, self.extents[i], axis.innermost_limit)
            for (i, axis), factors in zip(self.tiles.items(), tiles, strict=True)
        }
        return _with(values, changes)

    def describe(self, old: Values, new: Values) -> list[str]:
        changes = zip(self.axes, old, new, strict=True)
        return [axis.describe(before, after) for axis, before, after in changes if before != after]

    def _fitted_tiles(self, block: RegisterTile, rng: np.random.Generator) -> dict[int, Any]:
        shapes, odds = self._weighted_shapes(block)
        shape = shapes[rng.choice(len(shapes), p=odds)]
        layouts = [{i: self._spread(i, shape[i], rng) for i in block.spatial} for _ in range(4)]
        tiles = max(layouts, key=lambda t: block.unit.balance(math.prod(f[0] for f in t.values())))
        for index in block.reductions:
            sizes = np.array(self._innermost_options(index))
            tiles[index] = self._spread(index, int(rng.choice(sizes, p=sizes / sizes.sum())), rng)
        return tiles

    def _weighted_shapes(self, block: RegisterTile) -> tuple[list[dict[int, int]], np.ndarray]:
        if block not in self._shapes:
            shapes = list(block.shapes({i: self._innermost_options(i) for i in block.spatial}))
            depth = min(_DEEP, math.prod(self.extents[i] for i in block.reductions))
            odds = np.array([block.efficiency(shape, depth) for shape in shapes]) ** _SHARPNESS
            self._shapes[block] = shapes, odds / odds.sum()
        return self._shapes[block]

    def _innermost_options(self, index: int) -> list[int]:
        return [d for d in divisors(self.extents[index]) if d <= self.tiles[index].innermost_limit]

    def _innermost_steps(self, index: int, factors: tuple[int, ...]) -> list[tuple[int, ...]]:
        axis = self.tiles[index]
        steps = (step for n in (1, 2) for step in axis.resized(factors, axis.levels - 1, n))
        return list(dict.fromkeys(filter(axis.is_valid, steps)))

    def _spread(self, index: int, innermost: int, rng: np.random.Generator) -> tuple[int, ...]:
        """Deal what `innermost` leaves of the extent to the outer levels."""
        if self.tiles[index].levels == 1:
            return (self.extents[index],)
        outer = [1] * (self.tiles[index].levels - 1)
        for prime in prime_factors(self.extents[index] // innermost):
            outer[rng.integers(len(outer))] *= prime
        return (*outer, innermost)


def _with(values: Values, changes: Mapping[int, Any]) -> Values:
    return tuple(changes.get(index, value) for index, value in enumerate(values))
