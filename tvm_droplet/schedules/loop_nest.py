"""Questions about the blocks of an unscheduled kernel."""

import math

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, Schedule
from tvm.s_tir.schedule import SBlockRV


def leaf_blocks(schedule: Schedule) -> list[SBlockRV]:
    """The blocks under the root, producers first."""
    body = schedule.mod["main"].body
    if not isinstance(body, tvm.s_tir.SBlockRealize):
        return []
    return list(schedule.get_child_blocks(schedule.get_sblock(body.block.name_hint)))


def is_plain_nest(schedule: Schedule, block: SBlockRV) -> bool:
    """Whether the block has one loop for each axis, all of known length."""
    loops = [schedule.get(loop).extent for loop in schedule.get_loops(block)]
    axes = [axis.dom.extent for axis in schedule.get(block).iter_vars]
    return len(loops) == len(axes) and all(isinstance(n, tirx.IntImm) for n in loops + axes)


def is_reduction(block: SBlock) -> bool:
    return any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars)


def iterations(block: SBlock) -> int:
    extents = [axis.dom.extent for axis in block.iter_vars]
    return math.prod(int(extent) for extent in extents if isinstance(extent, tirx.IntImm))


def reduces_contiguously(block: SBlock) -> bool:
    """Whether every operand that varies with the innermost reduction does so in its last axis."""
    *_, variable = (
        axis.var
        for axis in block.iter_vars
        if axis.iter_type == axis.CommReduce and not _is_one(axis.dom.extent)
    )
    positions = []
    for read in block.reads:
        spans = zip(read.region, read.source.shape, strict=True)
        long_axes = [span.min for span, extent in spans if not _is_one(extent)]
        positions += [index is long_axes[-1] for index in long_axes if index.same_as(variable)]
    return bool(positions) and all(positions)


def contraction_operands(block: SBlock) -> list[tirx.Var]:
    """The two buffers of a sum of products, as in a convolution or a matmul; otherwise none."""
    if not is_reduction(block) or not isinstance(block.body, tirx.BufferStore):
        return []
    total = block.body.value
    if not isinstance(total, tirx.Add) or not isinstance(product := _uncast(total.b), tirx.Mul):
        return []
    factors = [_uncast(product.a), _uncast(product.b)]
    if all(isinstance(factor, tvm.ir.TensorLoad) for factor in factors):
        return [factor.source for factor in factors]
    return []


def has_contraction(func: tirx.PrimFunc) -> bool:
    return any(contraction_operands(block) for block in _blocks_of(func))


def packable_parameters(func: tirx.PrimFunc) -> set[int]:
    """The positions of the parameters that one contraction reads, and nothing else."""
    blocks = _blocks_of(func)
    positions = set()
    for position, param in enumerate(func.params):
        readers = [b for b in blocks if any(read.source.same_as(param) for read in b.reads)]
        if len(readers) == 1:
            uses = sum(operand.same_as(param) for operand in contraction_operands(readers[0]))
            if uses == 1:
                positions.add(position)
    return positions


def _blocks_of(func: tirx.PrimFunc) -> list[SBlock]:
    schedule = Schedule(tvm.IRModule({"main": func}))
    return [schedule.get(block) for block in leaf_blocks(schedule)]


def _is_one(extent: tirx.Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _uncast(value: tirx.Expr) -> tirx.Expr:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value
