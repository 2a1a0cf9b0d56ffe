"""The geometry that sketches with the same axes share: neighbours, features and fitted starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .axes import INLINE, ROOT, Axis, Choice, Location, Tile, WholeVectors, divisors, prime_factors
from .register_tile import LoopRole, RegisterTile, VectorUnit, is_power_of_two, vector_axes

Values = tuple[Any, ...]  # one for each axis

_SHARPNESS = 8  # how strongly starts favour the register tiles that the model likes
_SHALLOW = 12  # the reduction steps that are affordable where they have to be unrolled
_CHEAP_STEPS = 200  # unrolled vector instructions that compile in a fraction of a second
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
        for block, vector in vector_axes(roles, self.extents).items():
            loops = {i: role for i, role in roles.items() if role.block == block}
            if unit and all(self.extents[i] > 0 and self.tiles[i].levels > 1 for i in loops):
                self._blocks.append(RegisterTile(loops, vector, unit))
        self._unroll = {
            i: a for i, a in enumerate(axes) if isinstance(a, Choice) and a.name == "unroll"
        }

    @property
    def can_fit(self) -> bool:
        return bool(self._blocks)

    @property
    def promise(self) -> float:
        """The modelled efficiency of its best register tiles; 1 where nothing is modelled."""
        return math.prod(self._rated_shapes(block)[1].max() for block in self._blocks)

    def moves(
        self, values: Values, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Values]:
        """Change one axis."""
        for index, axis in enumerate(self.axes):
            if isinstance(axis, Location):
                others: Iterator[Any] = axis.moves(values[index], stride, locations.get(index, ()))
            else:
                others = axis.moves(values[index], stride)
            for other in others:
                moved = _with(values, {index: other})
                resizes = any(
                    index == b.vector and other[-1] != values[index][-1] for b in self._blocks
                )
                if not isinstance(axis, WholeVectors) or self._is_odd(values):
                    yield self.settled(moved) if resizes else moved

    def reshapes(self, values: Values) -> Iterator[Values]:
        """Change two sides of a register tile at once: alone, either step would spill or idle."""
        floor = 0.85 * self.efficiency(values)
        for block in self._blocks:
            steps = {i: self._innermost_steps(i, values[i]) for i in block.spatial}
            for first, second in itertools.combinations(block.spatial, 2):
                for one, other in itertools.product(steps[first], steps[second]):
                    reshaped = self.settled(_with(values, {first: one, second: other}))
                    if self.efficiency(reshaped) >= floor:
                        yield reshaped

    def settled(self, values: Values) -> Values:
        """With its vectors whole or split, as the model prefers."""
        if not self._blocks:
            return values
        choices = (False, True) if self._is_odd(values) else (False,)
        return max(((*values[:-1], whole) for whole in choices), key=self.efficiency)

    def is_slow_to_compile(self, values: Values) -> bool:
        return any(
            self._unrolled_steps(block, values)
            * block.registers({block.vector: values[block.vector][-1]}, whole=False)
            > (_CHEAP_STEPS if values[-1] else 3 * _CHEAP_STEPS)
            for block in self._blocks
        )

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
            share *= block.efficiency(sizes, depth, values[-1])
            if values[-1] and not is_power_of_two(sizes[block.vector]):
                is_unrolled = self._unrolled_steps(block, values) >= block.rows(sizes) * depth
                share *= 0.8 if is_unrolled else 0.2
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
        draws = (self._draw(rng) for _ in range(8))
        return next((v for v in draws if not self.is_slow_to_compile(v)), None) or self._draw(rng)

    def _draw(self, rng: np.random.Generator) -> Values:
        changes: dict[int, Any] = {}
        for block in self._blocks:
            changes |= self._fitted_tiles(block, rng)
        outer_loops = max((2 * len(block.spatial) for block in self._blocks), default=4)
        for index, axis in enumerate(self.axes):
            if isinstance(axis, Choice):
                odds = np.array([_odds(axis, option) for option in axis.possible])
                changes[index] = int(rng.choice(axis.possible, p=odds / odds.sum()))
            elif isinstance(axis, Location):
                # Deep inside its consumer, a block would be computed again and again.
                changes[index] = (
                    ROOT if rng.random() < 0.5 else int(rng.integers(INLINE, outer_loops))
                )
            elif isinstance(axis, Tile) and index not in changes and self.extents[index] > 0:
                size = int(rng.choice(self._innermost_options(index)))
                changes[index] = self._spread(index, size, rng)
        return self.settled(_with(self.example, changes))

    def refitted(self, values: Values, tiles: Sequence[tuple[int, ...]]) -> Values:
        """`values` with another kernel's tiles, brought to this one's extents."""
        changes = {
            i: axis.refit(factors, self.extents[i], axis.innermost_limit)
            for (i, axis), factors in zip(self.tiles.items(), tiles, strict=True)
        }
        return self.settled(_with(values, changes))

    def describe(self, old: Values, new: Values) -> list[str]:
        changes = zip(self.axes, old, new, strict=True)
        return [axis.describe(before, after) for axis, before, after in changes if before != after]

    def _fitted_tiles(self, block: RegisterTile, rng: np.random.Generator) -> dict[int, Any]:
        shapes, shares = self._rated_shapes(block)
        shape = shapes[rng.choice(len(shapes), p=shares**_SHARPNESS / (shares**_SHARPNESS).sum())]
        layouts = [{i: self._spread(i, shape[i], rng) for i in block.spatial} for _ in range(4)]
        tiles = max(layouts, key=lambda t: block.unit.balance(math.prod(f[0] for f in t.values())))
        is_whole = _best_use(block, shape, self._depth(block))[1]
        depth = _SHALLOW if is_whole else math.inf
        for index in reversed(block.reductions):
            sizes = np.array([n for n in self._innermost_options(index) if n <= max(depth, 1)])
            size = int(rng.choice(sizes, p=sizes**2.0 / (sizes**2.0).sum()))
            tiles[index], depth = self._spread(index, size, rng), depth / size
        return tiles

    def _rated_shapes(self, block: RegisterTile) -> tuple[list[dict[int, int]], np.ndarray]:
        if block not in self._shapes:
            shapes = list(block.shapes({i: self._innermost_options(i) for i in block.spatial}))
            shares = np.array([_best_use(block, shape, self._depth(block))[0] for shape in shapes])
            self._shapes[block] = shapes, shares
        return self._shapes[block]

    def _depth(self, block: RegisterTile) -> int:
        return min(_DEEP, math.prod(self._innermost_options(i)[-1] for i in block.reductions))

    def _is_odd(self, values: Values) -> bool:
        return not all(is_power_of_two(values[block.vector][-1]) for block in self._blocks)

    def _unrolled_steps(self, block: RegisterTile, values: Values) -> int:
        limit = max((axis.options[values[i]] for i, axis in self._unroll.items()), default=0)
        return block.unrolled_steps({i: values[i] for i in self.tiles}, limit)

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


def _odds(axis: Choice, index: int) -> float:
    """Accumulators need their loops unrolled to stay in registers; more costs compile time."""
    if axis.name != "unroll":
        return 1.0
    return axis.options[index] ** -0.4 if axis.options[index] > 0 else 1e-3


def _best_use(block: RegisterTile, shape: Mapping[int, int], depth: int) -> tuple[float, bool]:
    """A shape's efficiency at its best, and whether that is with whole vectors."""
    split = block.efficiency(shape, depth, whole=False)
    whole = 0.8 * block.efficiency(shape, min(depth, _SHALLOW), whole=True)
    return max(split, whole), whole > split


def _with(values: Values, changes: Mapping[int, Any]) -> Values:
    return tuple(changes.get(index, value) for index, value in enumerate(values))
