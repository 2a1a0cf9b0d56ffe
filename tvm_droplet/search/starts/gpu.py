"""Tiles that suit a GPU. Tensor-core blocks are whole warps as they are, and are not modelled."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..axes import with_changes
from ..core.axes import Factors, Values, prime_factors, with_factor_moved
from ..subspace import Subspace
from ..tiled_sketch import TiledSketch
from .thread_tile import BLOCK, STRUCTURE, THREAD, VIRTUAL, Gpu, ThreadTile

_DRAWS = 48  # that each start is the best of
_STEPS = 16  # the model's own climb from there, which measures nothing
_LEAST_UNROLL = 64  # accumulators stay in registers only if their loops are unrolled


class GpuSubspace(Subspace):
    def __init__(self, sketch: TiledSketch, gpu: Gpu) -> None:
        super().__init__(sketch.axes, sketch.example)
        for loops in sketch.blocks.values():
            is_plain = all(
                loop.nest.structure == STRUCTURE and self.extents[i] > 0
                for i, loop in loops.items()
            )
            if is_plain and not all(loop.is_reduction for loop in loops.values()):
                self.modelled.append(ThreadTile(loops, gpu))

    def efficiency(self, values: Values) -> float:
        return math.prod(block.efficiency(values) for block in self.modelled)

    def after_move(self, old: Values, new: Values) -> Values | None:
        return new if all(block.is_launchable(new) for block in self.modelled) else None

    def paired_moves(self, values: Values) -> Iterator[Values]:
        """Hand a factor of the threads from one loop to another, which keeps the warps whole."""
        for block in self.modelled:
            for giver, taker in itertools.permutations(block.spatial, 2):
                for prime in set(prime_factors(values[giver][THREAD])):
                    if values[taker][BLOCK] % prime == 0:
                        given = with_factor_moved(values[giver], prime, THREAD, BLOCK)
                        taken = with_factor_moved(values[taker], prime, BLOCK, THREAD)
                        yield with_changes(values, {giver: given, taker: taken})

    def _draw_tiles(self, block: ThreadTile, rng: np.random.Generator) -> dict[int, Factors]:
        draws = [self._draw(block, rng) for _ in range(_DRAWS)]
        best = max(draws, key=lambda draw: _merit(block, draw))
        for other in draws[:_STEPS]:
            index = int(rng.choice(list(other)))
            best = max(best, best | {index: other[index]}, key=lambda t: _merit(block, t))
        return best

    def _odds_of_unroll(self, limit: int) -> float:
        return 1e-3 if limit < _LEAST_UNROLL else 1.0

    def _draw(self, block: ThreadTile, rng: np.random.Generator) -> dict[int, Factors]:
        """Deal prime factors out of the outermost levels, up to a random size for each level."""
        tiles = {
            i: (self.extents[i],) + (1,) * (self.tiles[i].levels - 1)
            for i in block.spatial + block.reductions
        }
        levels = [
            (block.spatial, THREAD, block.gpu.warp << rng.integers(5)),
            (block.spatial, VIRTUAL, 1 << rng.integers(3)),
            (block.spatial, -1, 1 << rng.integers(5)),
            (block.spatial, -2, 1 << rng.integers(3)),
            (block.reductions, 1, 2 << rng.integers(4)),
            (block.reductions, -1, 1 << rng.integers(3)),
        ]
        for axes, level, room in levels:
            primes = [(i, prime) for i in axes for prime in prime_factors(tiles[i][BLOCK])]
            for index, prime in (primes[at] for at in rng.permutation(len(primes))):
                if prime <= 1.5 * room:
                    tiles[index], room = (
                        with_factor_moved(tiles[index], prime, BLOCK, level),
                        room / prime,
                    )
        return tiles


def _merit(block: ThreadTile, tiles: Mapping[int, Factors]) -> tuple[bool, bool, float]:
    fits = block.shared_bytes(tiles) <= block.gpu.shared_bytes
    return block.is_launchable(tiles), fits, block.efficiency(tiles)
