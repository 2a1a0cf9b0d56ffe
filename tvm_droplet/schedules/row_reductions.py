"""A design space for kernels that reduce along their rows, such as softmax.

MetaSchedule vectorises such a reduction only where several random choices agree. Here each keeps a
partial result in every vector lane, and a row goes through all stages while it is in the cache.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tvm.s_tir import SBlock, Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from .inlining import inline_cheap_blocks
from .loop_nest import (
    is_plain_nest,
    is_reduction,
    iterations,
    leaf_blocks,
    reduces_contiguously,
)

_NARROWEST = 4
_MOST_VECTORS = 8  # of partial results: enough to hide the latency of any operation


def row_by_row(schedule: Schedule, vector_bits: int) -> list[Schedule]:
    """One design space, or none for a kernel of another kind."""
    widths = [1 << bit for bit in range((_MOST_VECTORS * vector_bits // 32).bit_length())]
    blocks = leaf_blocks(schedule)
    reductions = [block for block in blocks if is_reduction(schedule.get(block))]
    if not reductions or not all(is_plain_nest(schedule, block) for block in blocks):
        return []
    if not all(_reduces_rows(schedule.get(block)) for block in reductions):
        return []
    rows = min(_outputs(schedule.get(block)) for block in reductions)
    try:
        inline_cheap_blocks(schedule)
        partial = [_factor_out_lanes(schedule, block, widths) for block in reductions]
        *stages, last = leaf_blocks(schedule)
        if (row := _row_loop(schedule, last, rows)) is None:
            return []
        for stage in reversed(stages):
            schedule.compute_at(stage, row, preserve_unit_loops=True)
        schedule.parallel(row)
        for block in partial:
            _vectorize_lanes(schedule, block)
        for block in (*stages, last):
            statement = schedule.get(block)
            if not is_reduction(statement) and iterations(statement) > rows:
                schedule.vectorize(_split_innermost(schedule, block, widths))
    except RuntimeError:  # not only ScheduleError: TVM asserts on a boolean sum, or on no rows
        return []
    return [schedule]


def _reduces_rows(block: SBlock) -> bool:
    """Along adjacent memory, in whole vectors, and without reuse that tiles could exploit."""
    axis = block.iter_vars[-1]
    length = int(axis.dom.extent)
    return (
        axis.iter_type == axis.CommReduce
        and length > _NARROWEST
        and length % _NARROWEST == 0
        and reduces_contiguously(block)
        and any(math.prod(map(int, r.source.shape)) >= iterations(block) for r in block.reads)
    )


def _outputs(block: SBlock) -> int:
    return math.prod(int(a.dom.extent) for a in block.iter_vars if a.iter_type == a.DataPar)


def _factor_out_lanes(schedule: Schedule, block: SBlockRV, widths: Sequence[int]) -> SBlockRV:
    length = int(schedule.get(block).iter_vars[-1].dom.extent)
    lane = _split_innermost(schedule, block, [w for w in widths if _NARROWEST <= w < length])
    return schedule.rfactor(lane, factor_axis=-1)


def _split_innermost(schedule: Schedule, block: SBlockRV, widths: Sequence[int]) -> LoopRV:
    loop = schedule.get_loops(block)[-1]
    options = [width for width in widths if _extent(schedule, loop) % width == 0]
    width = schedule.sample_categorical(options, [1 / len(options)] * len(options))
    return schedule.split(loop, [None, width])[1]


def _row_loop(schedule: Schedule, block: SBlockRV, rows: int) -> LoopRV | None:
    """The block's outer loops as one, if they run over just these rows."""
    loops = schedule.get_loops(block)
    counts = list(itertools.accumulate((_extent(schedule, loop) for loop in loops), operator.mul))
    return schedule.fuse(*loops[: counts.index(rows) + 1]) if rows in counts else None


def _vectorize_lanes(schedule: Schedule, block: SBlockRV) -> None:
    statement: Any = schedule.get(block)
    loops = schedule.get_loops(block)[1:]  # below the row's, one for each axis
    lanes = statement.writes[0].region[-1].min
    position = next(i for i, axis in enumerate(statement.iter_vars) if axis.var.same_as(lanes))
    schedule.reorder(*loops[:position], *loops[position + 1 :], loops[position])
    schedule.vectorize(loops[position])


def _extent(schedule: Schedule, loop: LoopRV) -> int:
    return int(schedule.get(loop).extent)
