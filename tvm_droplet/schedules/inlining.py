"""Which blocks of a kernel are better computed where they are read."""

import contextlib

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, Schedule, ScheduleError

from .loop_nest import contraction_operands, is_reduction, iterations, leaf_blocks


def inline_cheap_blocks(schedule: Schedule) -> None:
    """Merge chains of element-wise blocks, so that they pass over memory once."""
    for block in leaf_blocks(schedule):
        statement = schedule.get(block)
        if is_reduction(statement):
            continue
        consumers = [schedule.get(consumer) for consumer in schedule.get_consumers(block)]
        if len(consumers) > 1 and _branches(statement):
            continue
        if not any(_stays_apart(statement, consumer) for consumer in consumers):
            with contextlib.suppress(ScheduleError):
                schedule.compute_inline(block)


def _stays_apart(producer: SBlock, consumer: SBlock) -> bool:
    """Whether inlining would compute each value many times, or slow the consumer's inner loop."""
    if not isinstance(producer.body, tirx.BufferStore):
        return True
    value = producer.body.value
    if isinstance(value, tvm.ir.TensorLoad):
        if tvm_ffi.structural_equal(producer.body.indices, value.indices):
            return False
    elif _pads_outer_axes(producer):
        return bool(contraction_operands(consumer))
    return is_reduction(consumer) or iterations(consumer) > iterations(producer)


def _branches(block: SBlock) -> bool:
    value = block.body.value if isinstance(block.body, tirx.BufferStore) else None
    return isinstance(value, tvm.ir.Call) and "if_then_else" in getattr(value.op, "name", "")


def _pads_outer_axes(block: SBlock) -> bool:
    """Whether the block pads a tensor, with one branch serving a whole vector."""
    if not _branches(block) or len(block.reads) != 1:
        return False
    if not isinstance(inside := block.body.value.args[1], tvm.ir.TensorLoad):
        return False
    before, after = list(inside.source.shape), list(block.writes[0].source.shape)
    return bool(tvm_ffi.structural_equal(before[-1:], after[-1:]))
