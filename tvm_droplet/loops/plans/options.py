"""The values that a stage's coordinates can take, and the tiles that its model likes."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from ..registers import LEAST_LANES
from . import sizes
from .cost import StageCost
from .plan import INLINE, WHOLE, Tiling, inner_steps
from .sizes import divisors

_CODE_COST = 0.002  # the share of its speed that a start would give for one statement less
_LEAST_DEPTH = 16
MOST_CODE = 200  # vector statements in a tile; LLVM takes about a millisecond for each

Tile = tuple[int, ...]  # a size for each axis


class StageOptions:
    def __init__(self, cost: StageCost, can_partition: bool) -> None:
        self._can_partition = can_partition  # if not, every tile must divide its axis
        self.cost, self.nest, self.spatial = cost, cost.nest, cost.spatial
        self.stage, self.extents = cost.stage, cost.nest.extents
        self.reduced = self.nest.long(self.nest.reduced)
        self.shapes = functools.cache(self._shapes)
        self.slides_over = functools.cache(self.nest.slides_over)
        self.sizes = functools.cache(self._sizes)

    @functools.cached_property
    def vectors(self) -> list[int]:
        """Lanes along another axis than the last need sums to pay for the scattered stores."""
        axes = set(self.spatial if self.reduced else self.spatial[-1:])
        # Weights that can be repacked suit any axis, so they need nothing more.
        if not any(map(self.nest.is_repackable, self.cost.operands)):
            axes |= {axis for axis in self.reduced if axis == self.nest.row_axis}
            if not self.nest.branches:
                axes |= {axis for axis, last in self.cost.channels.items() if last is not None}
        wide = [axis for axis in sorted(axes) if self.extents[axis] >= LEAST_LANES]
        return wide or self.spatial[-1:] or [-1]

    @functools.cached_property
    def depths(self) -> list[int]:
        steps = [n for n in self._step_counts() if _LEAST_DEPTH <= n < self.nest.terms]
        return [*_thinned(steps), WHOLE]

    @functools.cached_property
    def unrolls(self) -> list[int]:
        return _thinned([n for n in self._step_counts() if n <= MOST_CODE])

    def jobs(self, tiling: Tiling, axis: int) -> list[int]:
        extent, size, cores = self.extents[axis], tiling.tile[axis], self.cost.cpu.cores
        if axis in self.reduced:
            # Only the outermost, and in equal parts.
            is_open = axis == self.reduced[0] and self.nest.terms >= self.nest.outputs / 16
            parts = [n for n in divisors(extent) if 1 < n <= cores and is_open]
            whole = [n for n in parts if axis != tiling.vector or extent // n % size == 0]
            return [1, *whole[-1:]]
        if extent % size and self._has_short_vectors(tiling):
            return [1]  # TVM vectorises them in a last tile only if it knows which job has that
        counts = divisors(math.ceil(extent / size))
        wanted = [1, 2, *(cores << shift for shift in range(12)), WHOLE]
        return sorted({next((n for n in counts if n >= least), counts[-1]) for least in wanted})

    def is_worth_copying(self, vector: int, operand: int) -> bool:
        if vector < 0 or operand not in self.cost.loops[vector].reads:
            return False
        loop = self.cost.loops[vector]
        is_across = loop.crosses_rows and operand in loop.strided_reads
        is_shared = any(operand not in self.cost.loops[axis].reads for axis in self.spatial)
        return is_across or (is_shared and operand in self.cost.reused)

    def code(self, tiling: Tiling) -> int:
        """How many vector statements are written out."""
        steps = inner_steps([self.extents[i] for i in self.reduced], tiling.unroll)
        return math.prod(steps) * self._statements(tiling.vector, tiling.tile)

    def with_tile(self, tiling: Tiling, vector: int, tile: Tile) -> Tiling:
        """With the copies that a new vector axis needs, and the unrolling that still fits."""
        if vector != tiling.vector:
            copies = tuple(int(i in self._transposed(vector)) or INLINE for i in self.stage.inputs)
            tiling = tiling._replace(copies=copies)
        tiling = tiling._replace(vector=vector, tile=tile)
        if vector in self.spatial and tile[vector] == 1:  # LLVM vectorises the innermost loop
            tiling = tiling._replace(order=(*(i for i in tiling.order if i != vector), vector))
        fitting = [n for n in self.unrolls if self.code(tiling._replace(unroll=n)) <= MOST_CODE]
        return tiling._replace(unroll=min(tiling.unroll, max(fitting, default=1)))

    def _has_short_vectors(self, tiling: Tiling) -> bool:
        """In the block itself, or where it stores its sums."""
        lanes = self.cost.lanes
        for axis in {tiling.vector, *self.spatial[-1:]} & {*self.spatial}:
            size, extent = tiling.tile[axis], self.extents[axis]
            is_ragged = extent % size and (extent % lanes or size % lanes)
            if is_ragged or (size > lanes and size % lanes):
                return True
        return False

    def _statements(self, vector: int, tile: Tile) -> int:
        """For one step. A tile that does not divide its axis is written out twice."""
        return math.prod(
            (math.ceil(size / self.cost.lanes) if axis == vector else size) * (2 if n % size else 1)
            for axis, (size, n) in enumerate(zip(tile, self.extents, strict=True))
        )

    def _transposed(self, vector: int) -> frozenset[int]:
        """The operands that lie across the lanes, and are worth another layout."""
        loop = self.cost.loops.get(vector)
        is_across = loop and loop.crosses_rows and not loop.group
        is_plain = is_across and self.cost.channels[vector] is None
        return loop.strided_reads & self.cost.reused if loop and is_plain else frozenset()

    def _sizes(self, axis: int, is_vector: bool) -> list[int]:
        extent, lanes = self.cost.loops[axis].group or self.extents[axis], self.cost.lanes
        cpu, is_free = self.cost.cpu, self._can_partition and extent == self.extents[axis]
        if not is_vector:
            return sizes.heights(extent, cpu, may_be_ragged=is_free)
        if axis in self.reduced:
            return sizes.partial_sums(extent, cpu, lanes, may_be_ragged=is_free)
        return sizes.widths(extent, lanes, may_be_ragged=is_free, may_be_odd=self._can_partition)

    def _shapes(self, vector: int) -> list[tuple[float, Tile]]:
        return self.rated(vector, self._tiles(vector))

    def rated(self, vector: int, tiles: Iterable[Tile]) -> list[tuple[float, Tile]]:
        """These tiles along a vector axis with their modelled efficiency, the best first."""
        as_given = self.cost.operands - self._transposed(vector)
        rate = functools.partial(self.cost.tile_efficiency, vector)
        copying = sum(self.cost.sizes[i] for i in self._transposed(vector)) / self.cost.ideal_cycles
        shares = {tile: rate(tile, self.nest.terms, as_given) for tile in tiles}
        rated = [
            (math.exp(-_CODE_COST * self._statements(vector, tile)) / (1 / share + copying), tile)
            for tile, share in shares.items()
        ]
        return sorted(rated, key=lambda pair: (-round(pair[0], 2), math.prod(pair[1])))

    def _tiles(self, vector: int) -> Iterator[Tile]:
        ones = dict.fromkeys(range(len(self.extents)), 1)
        if vector < 0:
            yield tuple(ones.values())
            return
        # Only a product's tile gains by its size; others need just enough to hide latencies.
        registers, shares_loads = self.cost.cpu.registers, self._reuses_operands(vector)
        most = registers if shares_loads else registers // 4 if self.reduced else 2
        others = [axis for axis in self.spatial if axis != vector and self.reduced]
        heights = [{}, *({i: n} for i in others for n in self.sizes(i, False)[1:])]
        heights += [
            {i: m, j: n}
            for i, j in itertools.combinations(others, 2)
            for m in divisors(self.extents[i])[1:3]
            for n in divisors(self.extents[j])[1:]
            if m * n < most
        ]
        if (channels := self.cost.channels[vector]) is not None:
            whole = {channels: self.extents[channels]}
            heights, most = [rows | whole for rows in heights], max(most, self.extents[channels])
        for width, rows in itertools.product(self.sizes(vector, True), heights):
            if math.ceil(width / self.cost.lanes) * math.prod(rows.values()) <= most:
                yield tuple((ones | rows | {vector: width}).values())

    def _reuses_operands(self, vector: int) -> bool:
        reads = [self.cost.loops[axis].reads for axis in self.spatial if axis != vector]
        return bool(self.reduced) and any(self.cost.loops[vector].reads - other for other in reads)

    def _step_counts(self) -> list[int]:
        """The lengths of the reduction's innermost parts."""
        counts, inner = {1}, 1
        for axis in reversed(self.reduced):
            counts |= {inner * part for part in divisors(self.extents[axis])}
            inner *= self.extents[axis]
        return sorted(counts)


def _thinned(counts: list[int]) -> list[int]:
    """Each about twice the one before, or more."""
    kept: list[int] = []
    for count in reversed(counts):
        if not kept or 1.7 * count <= kept[-1]:
            kept.append(count)
    return kept[::-1]
