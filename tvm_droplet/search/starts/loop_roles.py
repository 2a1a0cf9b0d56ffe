"""What a tiled loop means to its block."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import SBlockRealize

from ...schedules.registers import LoopRole

STRUCTURE = "meta_schedule.tiling_structure"


def role_of(loop: Any, mod: tvm.IRModule) -> LoopRole | None:
    """`None` unless the loop is about to be tiled with spatial loops inside the reductions."""
    for realize in nodes_of(loop, SBlockRealize):
        block = realize.block
        if not str(block.annotations.get(STRUCTURE, "")).endswith("RS"):
            continue
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            if uses(value, loop.loop_var):
                return _describe(block, axis, mod)
    return None


def repackable_tensors(block: Any, mod: tvm.IRModule) -> list[Any]:
    """The weights whose layout MetaSchedule may choose, to suit the tiles."""
    tensors = list(block.annotations.get("layout_free_placeholders", []))
    for func in mod.functions.values():
        tensors += [func.params[int(i)] for i in func.attrs.get("layout_free_buffers", [])]
    return tensors


def _describe(block: Any, axis: Any, mod: tvm.IRModule) -> LoopRole:
    repackable = repackable_tensors(block, mod)
    reads, strided, crosses_rows = set(), set(), False
    for operand, access in enumerate(block.reads):
        indices = [dimension.min for dimension in access.region]
        if not any(uses(index, axis.var) for index in indices):
            continue
        reads.add(operand)
        if not any(access.source.same_as(tensor) for tensor in repackable):
            crosses, skips = _steps_in(indices, access.source.shape, axis.var)
            crosses_rows |= crosses
            if crosses or skips:
                strided.add(operand)
    return LoopRole(
        block=str(block.name_hint),
        structure=str(block.annotations[STRUCTURE]),
        is_reduction=axis.iter_type == tvm.tirx.IterVar.CommReduce,
        element_bits=tvm.DataType(str(block.writes[0].source.dtype)).bits,
        operands=len(block.reads),
        reads=frozenset(reads),
        strided_reads=frozenset(strided),
        crosses_rows=crosses_rows,
    )


def _steps_in(indices: list[Any], shape: Any, variable: Any) -> tuple[bool, bool]:
    """Whether a step of the variable goes to another row, and whether it skips elements."""
    *outer, last = [
        index
        for index, extent in zip(indices, shape, strict=True)
        if getattr(extent, "value", 0) != 1 or uses(index, variable)
    ]
    scaled = any(uses(product, variable) for product in nodes_of(last, tvm.tirx.Mul))
    return any(uses(index, variable) for index in outer), scaled


def uses(expression: Any, variable: Any) -> bool:
    return any(variable.same_as(other) for other in nodes_of(expression, tvm.ir.Var))


def nodes_of(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
