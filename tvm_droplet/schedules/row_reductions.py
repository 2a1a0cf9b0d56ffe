"""Reductions along rows, as in softmax, with a partial result in every vector lane.

MetaSchedule vectorises such a reduction only where several random choices agree. The default
schedule takes one block at a time. The design space takes a row through all of a kernel's blocks
while it is in the cache.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from .loop_nest import LoopNest


def reduce_rows(
    schedule: Schedule, blocks: Sequence[SBlockRV], width_for: Callable[[int], Any]
) -> tuple[LoopRV, list[SBlockRV]]:
    """Put successive blocks under one loop over rows. Returns it, and the blocks of partial sums.

    `width_for` gives the number of partial results for a row's length. It raises `ValueError` if
    the last block's outer loops do not run over the rows.
    """
    stages, partial, rows = [], [], math.inf
    for block in blocks:
        nest = LoopNest(schedule.get(block))
        if (axis := nest.row_axis) is not None:
            factors = [None, width_for(nest.extents[axis])]
            _, lane = schedule.split(schedule.get_loops(block)[axis], factors)
            partial.append(schedule.rfactor(lane, factor_axis=-1))
            stages.append(partial[-1])
            rows = min(rows, nest.outputs)
        stages.append(block)
    loops = schedule.get_loops(stages.pop())
    counts = list(itertools.accumulate((int(schedule.get(x).extent) for x in loops), operator.mul))
    if rows == 1 and counts[0] > 1:
        row = schedule.add_unit_loop(loops[0])
    else:
        row = schedule.fuse(*loops[: counts.index(rows) + 1])
    for stage in reversed(stages):
        schedule.compute_at(stage, row, preserve_unit_loops=True)
    return row, partial


def vectorize_lanes(schedule: Schedule, partial: SBlockRV) -> None:
    statement: Any = schedule.get(partial)
    loops = schedule.get_loops(partial)[1:]  # below the row's, one for each axis
    lanes = statement.writes[0].region[-1].min
    position = next(i for i, axis in enumerate(statement.iter_vars) if axis.var.same_as(lanes))
    schedule.reorder(*loops[:position], *loops[position + 1 :], loops[position])
    schedule.vectorize(loops[position])
