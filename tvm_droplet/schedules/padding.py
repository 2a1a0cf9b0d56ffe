"""A schedule rule that offers a matrix product padded to extents that tile well.

MetaSchedule's tiles must divide their loops, so 700 columns never fill whole vectors and a prime
extent cannot be tiled at all. The padded copy costs a pass over the operands; the search measures
both forms and keeps the faster.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule.schedule_rule import PyScheduleRule
from tvm.tirx import IterVar

from ..search.core.axes import divisors
from .loop_nest import contraction_operands

_MOST_WASTE = 1.2
_LEAST_REUSE = 32  # multiplications for each element that is copied
_ROWS, _GOOD_ROWS = 4, range(3, 7)
_DEPTH, _GOOD_DEPTHS = 16, range(12, 65)


@derived_object
class PadProducts(PyScheduleRule):
    def __init__(self, vector_bits: int) -> None:
        self._vector_bits = vector_bits

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Schedule, block: Any) -> list[Schedule]:
        multiples = self._multiples(sch.get(block))
        if multiples is None:
            return [sch]
        padded = sch.copy()
        padded.seed(sch.fork_seed())
        try:
            padded.pad_einsum(block, multiples)
        except RuntimeError:  # its indices are not those of an Einstein sum
            return [sch]
        return [sch, padded]

    def clone(self) -> PadProducts:
        return PadProducts(self._vector_bits)

    def __str__(self) -> str:
        return "PadProducts"

    def _multiples(self, block: Any) -> list[int] | None:
        """What to round each of the block's axes up to, if that is worth trying."""
        if not _is_sum_of_products(block):
            return None
        extents = {axis.var: int(axis.dom.extent) for axis in block.iter_vars}
        *rows, vector = [axis.var for axis in block.iter_vars if axis.iter_type == IterVar.DataPar]
        lanes = self._vector_bits // tvm.DataType(str(block.body.buffer.dtype)).bits
        multiples = {}
        for variable, extent in extents.items():
            if variable.same_as(vector):
                wanted, tiles_well = 2 * lanes, extent % lanes == 0
            else:
                is_row = any(variable.same_as(row) for row in rows)
                wanted, good = (_ROWS, _GOOD_ROWS) if is_row else (_DEPTH, _GOOD_DEPTHS)
                tiles_well = any(size in good for size in divisors(extent))
            is_cheap = math.ceil(extent / wanted) * wanted <= _MOST_WASTE * extent
            if not tiles_well and is_cheap and _reuse(block, variable, extents) >= _LEAST_REUSE:
                multiples[variable] = wanted
        return [multiples.get(variable, 1) for variable in extents] if multiples else None


def _is_sum_of_products(block: Any) -> bool:
    """Zeros leave only such a reduction unchanged."""
    has_outputs = any(axis.iter_type == IterVar.DataPar for axis in block.iter_vars)
    is_sum = block.init is not None and contraction_operands(block)
    return bool(has_outputs and is_sum and block.body.indices)


def _reuse(block: Any, variable: Any, extents: dict[Any, int]) -> float:
    """The least that any tensor is reused which padding this axis would copy."""
    work = math.prod(extents.values())
    return min(
        (
            work / math.prod(map(int, access.source.shape))
            for access in [*block.reads, *block.writes]
            if any(variable.same_as(dimension.min) for dimension in access.region)
        ),
        default=0.0,
    )
