"""A design space with a product whose vector operand is first copied into a dense panel.

A tile walks down a few columns of that operand. Its rows lie far apart, which defeats the
prefetcher, and at a stride of 2 or 4 KiB they evict each other from the cache. BLAS libraries cure
both with such a copy (Goto and van de Geijn, 2008); MetaSchedule has none for a CPU.
"""

import contextlib
import math

import tvm
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from .loop_nest import STRUCTURE, LoopNest, is_plain_nest, repackable_tensors

_NEAR_BYTES = 512  # rows up to this long are as good as a panel
_LEAST_REUSE, _AMPLE_REUSE = 8, 128  # of each copied element
_WIDEST, _DEEPEST = 64, 256  # the innermost tiles: as MetaSchedule's, but deeper


def pack_operand(schedule: Schedule, block: SBlockRV) -> bool:
    """Returns whether the block has an operand that is worth the copy."""
    nest = LoopNest(schedule.get(block))
    if not (nest.factors and nest.spatial and is_plain_nest(schedule, block)):
        return False
    operand = next((i for i in range(nest.operands) if _is_far(nest, i, schedule.mod)), None)
    if operand is None:
        return False
    output_tile, panel = _tile(schedule, block, nest, _row_axes(nest, operand))
    schedule.compute_at(_copy_of(schedule, block, operand), panel, preserve_unit_loops=True)
    for consumer in schedule.get_consumers(block)[:1]:
        with contextlib.suppress(ScheduleError):
            schedule.reverse_compute_at(consumer, output_tile, preserve_unit_loops=True)
    return True


def _is_far(nest: LoopNest, operand: int, mod: tvm.IRModule) -> bool:
    read = nest.block.reads[operand]
    return bool(
        len(read.region) > 1
        and read.region[-1].min.same_as(nest.block.iter_vars[nest.spatial[-1]].var)
        and int(read.source.shape[-1]) * tvm.DataType(str(read.source.dtype)).bits > 8 * _NEAR_BYTES
        and math.prod(_row_axes(nest, operand).values()) >= _LEAST_REUSE
        and not any(map(read.source.same_as, repackable_tensors(nest.block, mod)))
    )


def _row_axes(nest: LoopNest, operand: int) -> dict[int, int]:
    """The extents of the spatial axes that do not index the operand, by position."""
    return {i: nest.extents[i] for i in nest.spatial if operand not in nest.loop(i).reads}


def _tile(
    sch: Schedule, block: SBlockRV, nest: LoopNest, rows: dict[int, int]
) -> tuple[LoopRV, LoopRV]:
    """As MetaSchedule does, but with many rows for each panel.

    Returns the loops that run over the tiles of the output and over the panels.
    """
    sch.annotate(block, STRUCTURE, "SSRSRS")
    inner_rows = _inner_rows(rows)
    spatial, reduced = [], []
    for position, loop in enumerate(sch.get_loops(block)):
        if position not in nest.spatial:
            reduced.append(sch.split(loop, sch.sample_perfect_tile(loop, 2, _DEEPEST)))
        elif position in rows:
            factors = sch.sample_partitioned_tile(loop, 4, 2, inner_rows[position])
            spatial.append(sch.split(loop, factors))
        else:
            spatial.append(sch.split(loop, sch.sample_perfect_tile(loop, 4, _WIDEST)))
    s, r = list(zip(*spatial, strict=True)), list(zip(*reduced, strict=True))
    sch.reorder(*s[0], *s[1], *r[0], *s[2], *r[1], *s[3])
    return s[1][-1], r[0][-1]


def _inner_rows(rows: dict[int, int]) -> dict[int, int]:
    """How much of each axis must lie within one panel's turn. The rest may run in parallel."""
    inner: dict[int, int] = {}
    for position, extent in reversed(rows.items()):
        least = math.ceil(_AMPLE_REUSE / math.prod(inner.values()))
        inner[position] = next((n for n in range(least, extent) if extent % n == 0), extent)
    return inner


def _copy_of(sch: Schedule, block: SBlockRV, operand: int) -> SBlockRV:
    """The block that makes the operand, such as its padding, serves as the copy."""
    tensor = sch.get(block).reads[operand].source
    for producer in sch.get_producers(block):
        nest = LoopNest(sch.get(producer))
        is_private = len(sch.get_consumers(producer)) == 1 and not nest.reduced
        if is_private and nest.block.writes[0].source.same_as(tensor):
            return producer
    return sch.cache_read(block, operand, "global")
