"""The geometry that sketches with the same axes share: neighbours, features and fitted starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...schedules.registers import LoopRole, VectorUnit
from ..core.axes import INLINE, ROOT, Axis, Choice, Location, Tile, Values, with_changes
from .cpu import VectorFit
from .fit import Fit
from .gpu import ThreadFit
from .thread_tile import Gpu


class Family:
    def __init__(
        self,
        axes: Sequence[Axis],
        roles: Mapping[int, LoopRole],
        example: Values,
        hardware: VectorUnit | Gpu | None,
    ) -> None:
        self.axes = list(axes)
        self.example = example
        self.sketches: list[int] = []
        self.fit: Fit
        if isinstance(hardware, VectorUnit):
            self.fit = VectorFit(axes, example, roles, hardware)
        elif isinstance(hardware, Gpu):
            self.fit = ThreadFit(axes, example, roles, hardware)
        else:
            self.fit = Fit(axes, example)
        self.tiles, self.extents = self.fit.tiles, self.fit.extents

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
                if moved := self.fit.after_move(values, with_changes(values, {index: other})):
                    yield moved

    def could_unroll_less(self, values: Values) -> bool:
        return any(
            axis.options[value] > min(axis.options[other] for other in axis.possible)
            for axis, value in zip(self.axes, values, strict=True)
            if isinstance(axis, Choice) and axis.name == "unroll"
        )

    def basin(self, values: Values) -> tuple[Any, ...]:
        """Descents from points with the same innermost tiles tend to end in the same place."""
        axes = [i for block in self.fit.spatial for i in block] or self.tiles
        return tuple(values[i][-1] for i in axes)

    def features(self, values: Values) -> list[float]:
        """A place for the point, such that near points are about as fast."""
        place = [
            x for axis, value in zip(self.axes, values, strict=True) for x in axis.features(value)
        ]
        return [*place, *self.fit.features(values), 3 * self.fit.efficiency(values)]

    def fitted(self, rng: np.random.Generator) -> Values:
        """A random point whose tiles suit the hardware."""
        changes = self.fit.draw_tiles(rng)
        outer_loops = max((2 * len(block) for block in self.fit.spatial), default=4)
        for index, axis in enumerate(self.axes):
            if isinstance(axis, Choice):
                odds = np.array([self.fit.odds(axis, option) for option in axis.possible])
                changes[index] = int(rng.choice(axis.possible, p=odds / odds.sum()))
            elif isinstance(axis, Location):
                # Deep inside its consumer, a block would be computed again and again.
                changes[index] = (
                    ROOT if rng.random() < 0.5 else int(rng.integers(INLINE, outer_loops))
                )
            elif isinstance(axis, Tile) and index not in changes and self.extents[index] > 0:
                size = int(rng.choice(self.fit.innermost_options(index)))
                changes[index] = self.fit.spread(index, size, rng)
        return self.fit.settled(with_changes(self.example, changes))

    def refitted(self, values: Values, tiles: Sequence[tuple[int, ...]]) -> Values:
        """`values` with another kernel's tiles, brought to this one's extents."""
        changes = {
            i: axis.refit(factors, self.extents[i], axis.innermost_limit)
            for (i, axis), factors in zip(self.tiles.items(), tiles, strict=True)
        }
        return self.fit.settled(with_changes(values, changes))

    def describe(self, old: Values, new: Values) -> list[str]:
        changes = zip(self.axes, old, new, strict=True)
        return [axis.describe(before, after) for axis, before, after in changes if before != after]
