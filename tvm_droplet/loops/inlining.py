"""Which blocks of a kernel are better computed where they are read."""

import contextlib

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, Schedule, ScheduleError

from .loop_nest import LoopNest, leaf_blocks


def inline_cheap_blocks(schedule: Schedule) -> None:
    """Merge chains of element-wise blocks, so that they pass over memory once."""
    for block in leaf_blocks(schedule):
        nest = LoopNest(schedule.get(block))
        consumers = [LoopNest(schedule.get(other)) for other in schedule.get_consumers(block)]
        if nest.reduced or (len(consumers) > 1 and _branches(nest.block)):
            continue
        if not any(_stays_apart(nest, consumer) for consumer in consumers):
            with contextlib.suppress(ScheduleError):
                schedule.compute_inline(block)


def _stays_apart(producer: LoopNest, consumer: LoopNest) -> bool:
    """Whether inlining would compute each value many times, or slow the consumer's inner loop."""
    if not isinstance(producer.block.body, tirx.BufferStore):
        return True
    value = producer.block.body.value
    if isinstance(value, tvm.ir.TensorLoad):
        if tvm_ffi.structural_equal(producer.block.body.indices, value.indices):
            return False
    elif _pads_outer_axes(producer.block):
        return bool(consumer.factors)
    return bool(consumer.reduced) or consumer.iterations > producer.iterations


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
