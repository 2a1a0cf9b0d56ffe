"""Tiles that suit a CPU's vector registers and cores."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ...cpu.cpu import Cpu
from ...loops.registers import MOST_LOOP_STEPS, RegisterTile, is_power_of_two
from ..axes import NamedChoice
from ..core.axes import Factors, Values
from ..subspace import Subspace
from ..tiled_sketch import TiledSketch

_SHARPNESS = 8  # how strongly starts favour the register tiles that the model likes
_SHALLOW = 12  # the reduction steps that are affordable where they have to be unrolled
_DEEP = 64  # reduction steps that make storing the accumulators cheap
_DEEPEST = 256  # beyond which their operands no longer stay in the first cache
_POOR = 0.5  # a share of the peak
_MOST_LOOP_ROWS = 8


class CpuSubspace(Subspace):
    """The last of the values says whether odd vectors stay whole."""

    def __init__(self, sketch: TiledSketch, cpu: Cpu) -> None:
        super().__init__(sketch.axes, sketch.example)
        self._shapes: dict[RegisterTile, tuple[list[dict[int, int]], np.ndarray]] = {}
        for name, vector in sketch.vector_axes.items():
            if all(self.extents[i] > 0 and self.tiles[i].levels > 1 for i in sketch.blocks[name]):
                self.modelled.append(RegisterTile(sketch.blocks[name], vector, cpu))
        self._unroll = {
            i: a
            for i, a in enumerate(self.axes)
            if isinstance(a, NamedChoice) and a.name == "unroll"
        }

    def best_efficiency(self) -> float:
        return math.prod(self._rated_shapes(block)[1].max() for block in self.modelled)

    def after_move(self, old: Values, new: Values) -> Values | None:
        if any(old[block.vector][-1] != new[block.vector][-1] for block in self.modelled):
            return self.settled(new)
        changes_nothing = self.modelled and old[-1] != new[-1] and not self._is_odd(old)
        return None if changes_nothing else new

    def settled(self, values: Values) -> Values:
        """With its vectors whole or split, as the model prefers."""
        if not self.modelled:
            return values
        choices = (False, True) if self._is_odd(values) else (False,)
        return max(((*values[:-1], whole) for whole in choices), key=self.efficiency)

    def efficiency(self, values: Values) -> float:
        share, tiles = 1.0, {i: values[i] for i in self.tiles}
        for block in self.modelled:
            sizes = {i: values[i][-1] for i in block.spatial}
            depth = math.prod(values[i][-1] for i in block.reductions)
            length = values[block.vector][-2] if sizes[block.vector] == 1 else 0
            as_loop = block.loop_efficiency(length, block.rows(sizes), depth)
            steps = block.steps_in_registers(tiles)
            is_fragile = values[-1] and block.needs_unrolling(sizes[block.vector])
            as_vectors = block.efficiency(sizes, depth if is_fragile else steps, values[-1])
            share *= max(as_vectors, as_loop)
            if is_fragile:
                unrolled = block.unrolled_steps(tiles, self._unroll_limit(values))
                share *= 0.8 if unrolled >= block.rows(sizes) * depth else 0.2
            share *= block.cpu.balance(math.prod(math.prod(values[i][:2]) for i in block.spatial))
        return share

    def _odds_of_unroll(self, limit: int) -> float:
        """Accumulators need their loops unrolled to stay in registers; more costs compile time."""
        return limit**-0.4 if limit > 0 else 1e-3

    def _draw_tiles(self, block: RegisterTile, rng: np.random.Generator) -> dict[int, Factors]:
        shapes, shares = self._rated_shapes(block)
        # Where no vector tile does well, as at a stride or a prime extent, LLVM's vectors may.
        suits_a_loop = block.loop_efficiency(self.extents[block.vector], 1, 1) > 0
        if shares.max() < _POOR and suits_a_loop and rng.random() < 0.5:
            return self._tiles_under_a_loop(block, shapes, rng)
        shape = shapes[rng.choice(len(shapes), p=shares**_SHARPNESS / (shares**_SHARPNESS).sum())]
        depth = _SHALLOW if _best_use(block, shape, self._depth(block))[1] else _DEEPEST
        spatial = self._balanced(block, shape, rng)
        return spatial | self._reduction_tiles(reversed(block.reductions), depth, rng)

    def _tiles_under_a_loop(
        self, block: RegisterTile, shapes: list[dict[int, int]], rng: np.random.Generator
    ) -> dict[int, Factors]:
        scalar = [s for s in shapes if s[block.vector] == 1 and block.rows(s) <= _MOST_LOOP_ROWS]
        shape = dict(scalar[rng.integers(len(scalar))])
        del shape[block.vector]
        loop = (*[1] * (self.tiles[block.vector].levels - 2), self.extents[block.vector], 1)
        # Any reduction may be the one along which the rows share their loads.
        order, depth = rng.permutation(block.reductions), MOST_LOOP_STEPS / block.rows(shape)
        reductions = self._reduction_tiles(map(int, order), depth, rng)
        return {**self._balanced(block, shape, rng), block.vector: loop, **reductions}

    def _balanced(
        self, block: RegisterTile, shape: dict[int, int], rng: np.random.Generator
    ) -> dict[int, Factors]:
        layouts = [{i: self._spread(i, size, rng) for i, size in shape.items()} for _ in range(4)]
        return max(layouts, key=lambda t: block.cpu.balance(math.prod(f[0] for f in t.values())))

    def _reduction_tiles(
        self, axes: Iterable[int], depth: float, rng: np.random.Generator
    ) -> dict[int, Factors]:
        """Deep ones, of up to `depth` steps in all. The first axes choose first."""
        tiles = {}
        for index in axes:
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
        return not all(is_power_of_two(values[block.vector][-1]) for block in self.modelled)

    def _unroll_limit(self, values: Values) -> int:
        return max((axis.options[values[i]] for i, axis in self._unroll.items()), default=0)


def _best_use(block: RegisterTile, shape: Mapping[int, int], depth: int) -> tuple[float, bool]:
    """A shape's efficiency at its best, and whether that takes an unrolled reduction."""
    if not block.needs_unrolling(shape[block.vector]):
        return max(block.efficiency(shape, depth, whole) for whole in (False, True)), False
    split = block.efficiency(shape, depth, whole=False)
    whole = 0.8 * block.efficiency(shape, min(depth, _SHALLOW), whole=True)
    return max(split, whole), whole > split
