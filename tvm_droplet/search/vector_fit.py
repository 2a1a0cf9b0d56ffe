"""Tiles that suit a CPU's vector registers and cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .axes import Axis, Choice, Values, with_changes
from .fit import Fit
from .register_tile import LoopRole, RegisterTile, VectorUnit, is_power_of_two, vector_axes

_SHARPNESS = 8  # how strongly starts favour the register tiles that the model likes
_SHALLOW = 12  # the reduction steps that are affordable where they have to be unrolled
_CHEAP_STEPS = 200  # unrolled vector instructions that compile in a fraction of a second
_DEEP = 64  # reduction steps that make storing the accumulators cheap


class VectorFit(Fit):
    """The last of the values says whether odd vectors stay whole."""

    def __init__(
        self, axes: Sequence[Axis], example: Values, roles: Mapping[int, LoopRole], unit: VectorUnit
    ) -> None:
        super().__init__(axes, example)
        self._blocks: list[RegisterTile] = []
        self._shapes: dict[RegisterTile, tuple[list[dict[int, int]], np.ndarray]] = {}
        for block, vector in vector_axes(roles, self.extents).items():
            loops = {i: role for i, role in roles.items() if role.block == block}
            if all(self.extents[i] > 0 and self.tiles[i].levels > 1 for i in loops):
                self._blocks.append(RegisterTile(loops, vector, unit))
        self._unroll = {
            i: a for i, a in enumerate(axes) if isinstance(a, Choice) and a.name == "unroll"
        }
        self.spatial = [block.spatial for block in self._blocks]
        self.is_modelled = bool(self._blocks)

    @property
    def promise(self) -> float:
        return math.prod(self._rated_shapes(block)[1].max() for block in self._blocks)

    def after_move(self, old: Values, new: Values) -> Values | None:
        if any(old[block.vector][-1] != new[block.vector][-1] for block in self._blocks):
            return self.settled(new)
        changes_nothing = self._blocks and old[-1] != new[-1] and not self._is_odd(old)
        return None if changes_nothing else new

    def reshapes(self, values: Values) -> Iterator[Values]:
        """Change two sides of a register tile at once: alone, either step would spill or idle."""
        floor = 0.85 * self.efficiency(values)
        for block in self._blocks:
            steps = {i: self._innermost_steps(i, values[i]) for i in block.spatial}
            for first, second in itertools.combinations(block.spatial, 2):
                for one, other in itertools.product(steps[first], steps[second]):
                    reshaped = self.settled(with_changes(values, {first: one, second: other}))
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

    def efficiency(self, values: Values) -> float:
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
        return [
            2 * block.unit.balance(math.prod(values[i][0] for i in block.spatial))
            for block in self._blocks
        ]

    def draw_tiles(self, rng: np.random.Generator) -> dict[int, Any]:
        return {i: tile for b in self._blocks for i, tile in self._fitted_tiles(b, rng).items()}

    def odds(self, axis: Choice, index: int) -> float:
        """Accumulators need their loops unrolled to stay in registers; more costs compile time."""
        if axis.name != "unroll":
            return 1.0
        return axis.options[index] ** -0.4 if axis.options[index] > 0 else 1e-3

    def _fitted_tiles(self, block: RegisterTile, rng: np.random.Generator) -> dict[int, Any]:
        shapes, shares = self._rated_shapes(block)
        shape = shapes[rng.choice(len(shapes), p=shares**_SHARPNESS / (shares**_SHARPNESS).sum())]
        layouts = [{i: self.spread(i, shape[i], rng) for i in block.spatial} for _ in range(4)]
        tiles = max(layouts, key=lambda t: block.unit.balance(math.prod(f[0] for f in t.values())))
        is_whole = _best_use(block, shape, self._depth(block))[1]
        depth = _SHALLOW if is_whole else math.inf
        for index in reversed(block.reductions):
            sizes = np.array([n for n in self.innermost_options(index) if n <= max(depth, 1)])
            size = int(rng.choice(sizes, p=sizes**2.0 / (sizes**2.0).sum()))
            tiles[index], depth = self.spread(index, size, rng), depth / size
        return tiles

    def _rated_shapes(self, block: RegisterTile) -> tuple[list[dict[int, int]], np.ndarray]:
        if block not in self._shapes:
            shapes = list(block.shapes({i: self.innermost_options(i) for i in block.spatial}))
            shares = np.array([_best_use(block, shape, self._depth(block))[0] for shape in shapes])
            self._shapes[block] = shapes, shares
        return self._shapes[block]

    def _depth(self, block: RegisterTile) -> int:
        return min(_DEEP, math.prod(self.innermost_options(i)[-1] for i in block.reductions))

    def _is_odd(self, values: Values) -> bool:
        return not all(is_power_of_two(values[block.vector][-1]) for block in self._blocks)

    def _unrolled_steps(self, block: RegisterTile, values: Values) -> int:
        limit = max((axis.options[values[i]] for i, axis in self._unroll.items()), default=0)
        return block.unrolled_steps({i: values[i] for i in self.tiles}, limit)

    def _innermost_steps(self, index: int, factors: tuple[int, ...]) -> list[tuple[int, ...]]:
        axis = self.tiles[index]
        steps = (step for n in (1, 2) for step in axis.resized(factors, axis.levels - 1, n))
        return list(dict.fromkeys(filter(axis.is_valid, steps)))


def _best_use(block: RegisterTile, shape: Mapping[int, int], depth: int) -> tuple[float, bool]:
    """A shape's efficiency at its best, and whether that is with whole vectors."""
    split = block.efficiency(shape, depth, whole=False)
    whole = 0.8 * block.efficiency(shape, min(depth, _SHALLOW), whole=True)
    return max(split, whole), whole > split
