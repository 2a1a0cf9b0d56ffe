"""A rough count of a plan's cycles. It guides the search, and timing has the last word."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from ...cpu.cpu import Cpu
from ..registers import RegisterTile
from .plan import BESIDE, IN_TILES, INLINE, Plan, Tiling, cut, inner_steps
from .stages import Stage
from .traffic import Traffic

_LANES_CYCLES = 12  # to sum the lanes of a vector
_LOAD_CYCLES = 0.25
_RAGGED = 0.98  # the share of its speed that a tile keeps if it does not divide an axis
_TESTED_TILE = 2  # what a last tile adds, in tiles, if it has to test where it ends
_WIDEST_HALO = 16  # an operand that is longer by more is no window's input
_LEAST_REUSE = 4  # reads of each element, from which a copy may pay


class StageCost:
    def __init__(self, stage: Stage, cpu: Cpu) -> None:
        self.stage, self.nest, self.cpu = stage, stage.nest, cpu
        self.lanes = cpu.lanes(self.nest.element_bits)
        self.loops = {i: self.nest.loop(i) for i in self.nest.long(range(len(self.nest.extents)))}
        self.channels = {axis: self.nest.channels_of(axis) for axis in self.loops}
        self.spatial = self.nest.long(self.nest.spatial)
        self.sizes = [math.prod(map(int, read.source.shape)) for read in self.nest.block.reads]
        self.operands = frozenset(range(self.nest.operands))
        #: The operands that are read often enough to pay for another layout.
        self.reused = frozenset(
            i for i, size in enumerate(self.sizes) if self.nest.iterations >= _LEAST_REUSE * size
        )
        self.ideal_cycles = self.nest.iterations / self.lanes / 2
        self.traffic = Traffic(self.nest, cpu)
        self.cycles = functools.lru_cache(4096)(self._cycles)
        self.registers = functools.cache(self._registers)
        self.tile_efficiency = functools.cache(self._tile_efficiency)

    def _cycles(self, tiling: Tiling, is_nested: bool) -> float:
        """On one core, and without the copies."""
        places = dict(zip(self.stage.inputs, tiling.copies, strict=True))
        copied = frozenset(operand for operand, place in places.items() if place != INLINE)
        as_given = self.operands - copied - (self.reused - places.keys())
        depth = math.prod(
            inner_steps([self.nest.extents[i] for i in self.nest.reduced], tiling.depth)
        )
        busy = self.ideal_cycles / self.tile_efficiency(tiling.vector, tiling.tile, depth, as_given)
        for axis in self.spatial:
            if self.nest.extents[axis] % tiling.tile[axis] and tiling.jobs[axis] > 1:
                busy *= 1 + _TESTED_TILE * tiling.tile[axis] / self.nest.extents[axis]
        waiting = self.traffic.cycles(tiling, copied)
        # The two overlap, but not wholly. A nested stage finds much of its data in the cache.
        return math.hypot(busy, waiting * (0.3 if is_nested else 1))

    def balance(self, tiling: Tiling) -> float:
        """How many cores' worth of work goes on at once. TVM deals jobs out in equal runs."""
        jobs, share = 1, 1.0
        for axis in self.loops:
            size = tiling.tile[axis] if axis in self.spatial else 1
            parts, each, size = cut(self.nest.extents[axis], size, tiling.jobs[axis])
            jobs, share = jobs * parts, share * min(each * size / self.nest.extents[axis], 1)
        return 1 / min(share * math.ceil(jobs / self.cpu.cores), 1)

    def repeats(self, tiling: Tiling, operand: int, place: int) -> float:
        """How often each element of an operand is made, if that happens at a place in our loops."""
        times, shape = 1.0, list(map(int, self.nest.block.reads[operand].source.shape))
        for level, axis in enumerate(tiling.order, start=IN_TILES):
            parts, each, _ = cut(self.nest.extents[axis], tiling.tile[axis], tiling.jobs[axis])
            count = parts * each if place >= level else parts if place > BESIDE else 1
            if operand not in self.loops[axis].reads:
                times *= count
            elif len(shape) == len(self.nest.spatial) and axis < len(shape):
                halo = shape[axis] - self.nest.extents[axis]
                if 0 < halo <= _WIDEST_HALO:
                    times *= 1 + (count - 1) * halo / shape[axis]
        return times

    def _registers(self, vector: int, as_given: frozenset[int]) -> RegisterTile:
        """Other operands than those `as_given` are laid out to suit the vector."""
        loops = {axis: self.loops[axis] for axis in self.spatial}
        loop = self.loops[vector]
        strided = loop.strided_reads & as_given if loop.crosses_rows else loop.strided_reads
        if loop.group or self.channels[vector] is not None:
            strided = frozenset()
        loops[vector] = replace(loop, is_reduction=False, strided_reads=strided)
        return RegisterTile(loops, vector, self.cpu, _LOAD_CYCLES)

    def _tile_efficiency(
        self, vector: int, tile: tuple[int, ...], depth: int, as_given: frozenset[int]
    ) -> float:
        if vector < 0:
            return 1 / self.lanes
        model, extents, width = self.registers(vector, as_given), self.nest.extents, tile[vector]
        sizes = {axis: tile[axis] for axis in model.spatial}
        if self.nest.reduced:
            share = model.efficiency(sizes, depth, whole=True)
        else:
            is_gathered = (
                self.channels[vector] is None and self.loops[vector].strided_reads & as_given
            )
            share = width / math.ceil(width / self.lanes) / self.lanes / (8 if is_gathered else 2)
        if width == 1 and vector in self.spatial:
            as_loop = model.loop_efficiency(extents[vector], model.rows(sizes), depth)
            share = max(share, min(as_loop, 0.3))
        for axis, size in sizes.items():
            if extents[axis] % size:
                share *= _RAGGED * math.sqrt(extents[axis] / math.ceil(extents[axis] / size) / size)
        if extents[vector] % width:  # the last vector's idle lanes
            share *= extents[vector] / math.ceil(extents[vector] / self.lanes) / self.lanes
        # What each output costs beyond its sum, in the units of one step.
        extra = 0.0
        if vector in self.nest.reduced:
            extra = 2 * _LANES_CYCLES * self.lanes
        elif vector != self.spatial[-1] and self.channels[vector] is None:
            extra = 2 * self.lanes
        return 1 / (1 / share + extra / self.nest.terms)


def cycles_by_stage(costs: Sequence[StageCost], plan: Plan) -> list[float]:
    """With what they repeat, and shared among the cores."""
    factors: dict[int, float] = {}  # repeats, over the cores at work
    cycles: dict[int, float] = {}
    for index in reversed(range(len(plan))):
        cost, tiling, readers = costs[index], plan[index], costs[index].stage.readers
        if tiling.place == INLINE:
            factors[index] = factors[readers[0][0]]
            cycles[index] = factors[index] * sum(costs[i].ideal_cycles for i, _ in readers) / 2
            continue
        launch = 0.0
        if nested := is_nested(costs, plan, index):
            reader, operand = readers[0]
            repeats = costs[reader].repeats(plan[reader], operand, tiling.place)
            factors[index] = factors[reader] * repeats
        else:
            factors[index] = 1 / cost.balance(tiling)
            launch = cost.cpu.launch_cycles if factors[index] < 1 else 0.0
        copied = sum(
            cost.sizes[operand]
            * cost.repeats(tiling, operand, place)
            / (1 if operand in cost.loops[tiling.vector].strided_reads else cost.lanes / 3)
            for operand, place in zip(cost.stage.inputs, tiling.copies, strict=True)
            if place != INLINE
        )
        cycles[index] = launch + factors[index] * (cost.cycles(tiling, nested) + copied)
    return [cycles[index] for index in range(len(plan))]


def is_nested(costs: Sequence[StageCost], plan: Plan, index: int) -> bool:
    stage, tiling = costs[index].stage, plan[index]
    is_row = tiling.vector in stage.nest.reduced
    ends_short = is_row and stage.nest.extents[tiling.vector] % tiling.tile[tiling.vector]
    if stage.is_output or not stage.readers or ends_short:
        return False
    return tiling.place > BESIDE or is_nested(costs, plan, stage.readers[0][0])
