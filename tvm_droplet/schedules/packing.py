"""A schedule rule that offers a product whose vector operand is first copied into a dense panel.

A tile walks down a few columns of that operand. Its rows lie far apart, which defeats the
prefetcher, and at a stride of 2 or 4 KiB they evict each other from the cache. BLAS libraries cure
both with such a copy (Goto and van de Geijn, 2008); MetaSchedule has none for a CPU.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.meta_schedule.schedule_rule import PyScheduleRule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..search.core.axes import divisors
from ..search.starts.loop_roles import STRUCTURE, repackable_tensors, uses
from .loop_nest import contraction_operands, is_plain_nest, is_reduction

_NEAR_BYTES = 512  # rows up to this long are as good as a panel
_LEAST_REUSE, _AMPLE_REUSE = 8, 128  # of each copied element
_WIDEST, _DEEPEST = 64, 256  # the innermost tiles: as MetaSchedule's, but deeper


@derived_object
class PackOperand(PyScheduleRule):
    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Schedule, block: SBlockRV) -> list[Schedule]:
        operand = _far_operand(sch, block)
        if operand is None:
            return [sch]
        packed = sch.copy()
        packed.seed(sch.fork_seed())
        try:
            output_tile, panel = _tile(packed, block, _row_axes(sch.get(block), operand))
            packed.compute_at(_copy_of(packed, block, operand), panel, preserve_unit_loops=True)
        except RuntimeError:  # whatever TVM refuses, the other spaces remain
            return [sch]
        for consumer in packed.get_consumers(block)[:1]:
            with contextlib.suppress(ScheduleError):
                packed.reverse_compute_at(consumer, output_tile, preserve_unit_loops=True)
        return [sch, packed]

    def clone(self) -> PackOperand:
        return PackOperand()

    def __str__(self) -> str:
        return "PackOperand"


def _far_operand(sch: Schedule, block: SBlockRV) -> int | None:
    """The position among the block's reads of the operand that is worth a copy."""
    statement = sch.get(block)
    if not contraction_operands(statement) or not is_plain_nest(sch, block):
        return None
    columns = [axis.var for axis in statement.iter_vars if axis.iter_type == axis.DataPar][-1:]
    for position, read in enumerate(statement.reads):
        tensor = read.source
        if (
            len(read.region) > 1
            and any(map(read.region[-1].min.same_as, columns))
            and int(tensor.shape[-1]) * tvm.DataType(str(tensor.dtype)).bits > 8 * _NEAR_BYTES
            and math.prod(_row_axes(statement, position).values()) >= _LEAST_REUSE
            and not any(map(tensor.same_as, repackable_tensors(statement, sch.mod)))
        ):
            return position
    return None


def _row_axes(block: Any, operand: int) -> dict[int, int]:
    """The extents of the spatial axes that do not index the operand, by position."""
    indices = [span.min for span in block.reads[operand].region]
    return {
        position: int(axis.dom.extent)
        for position, axis in enumerate(block.iter_vars)
        if axis.iter_type == axis.DataPar and not any(uses(index, axis.var) for index in indices)
    }


def _tile(sch: Schedule, block: SBlockRV, rows: dict[int, int]) -> tuple[LoopRV, LoopRV]:
    """As MetaSchedule does, but with many rows for each panel.

    Returns the loops that run over the tiles of the output and over the panels.
    """
    sch.annotate(block, STRUCTURE, "SSRSRS")
    inner_rows = _inner_rows(rows)
    spatial, reduced = [], []
    axes = zip(sch.get(block).iter_vars, sch.get_loops(block), strict=True)
    for position, (axis, loop) in enumerate(axes):
        if axis.iter_type != axis.DataPar:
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
        wanted = _AMPLE_REUSE / math.prod(inner.values())
        inner[position] = next((size for size in divisors(extent) if size >= wanted), extent)
    return inner


def _copy_of(sch: Schedule, block: SBlockRV, operand: int) -> SBlockRV:
    """The block that makes the operand, such as its padding, serves as the copy."""
    tensor = sch.get(block).reads[operand].source
    for producer in sch.get_producers(block):
        statement = sch.get(producer)
        is_private = len(sch.get_consumers(producer)) == 1 and not is_reduction(statement)
        if is_private and statement.writes[0].source.same_as(tensor):
            return producer
    return sch.cache_read(block, operand, "global")
