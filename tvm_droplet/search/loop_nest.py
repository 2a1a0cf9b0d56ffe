"""What a tiled loop means to its block."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import SBlockRealize

from .register_tile import LoopRole

_STRUCTURE = "meta_schedule.tiling_structure"


def role_of(loop: Any, mod: tvm.IRModule) -> LoopRole | None:
    """`None` unless the loop is about to be tiled with spatial loops inside the reductions."""
    for realize in nodes_of(loop, SBlockRealize):
        block = realize.block
        if not str(block.annotations.get(_STRUCTURE, "")).endswith("RS"):
            continue
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            if _uses(value, loop.loop_var):
                return _describe(block, axis, mod)
    return None


def _describe(block: Any, axis: Any, mod: tvm.IRModule) -> LoopRole:
    repackable = list(block.annotations.get("layout_free_placeholders", []))
    for func in mod.functions.values():
        repackable += [func.params[int(i)] for i in func.attrs.get("layout_free_buffers", [])]
    reads, strided = set(), set()
    for operand, access in enumerate(block.reads):
        indices = [dimension.min for dimension in access.region]
        if any(_uses(index, axis.var) for index in indices):
            reads.add(operand)
            if not _is_contiguous(indices, access.source.shape, axis.var) and not any(
                access.source.same_as(tensor) for tensor in repackable
            ):
                strided.add(operand)
    return LoopRole(
        block=str(block.name_hint),
        structure=str(block.annotations[_STRUCTURE]),
        is_reduction=axis.iter_type == tvm.tirx.IterVar.CommReduce,
        element_bits=tvm.DataType(str(block.writes[0].source.dtype)).bits,
        operands=len(block.reads),
        reads=frozenset(reads),
        strided_reads=frozenset(strided),
    )


def _is_contiguous(indices: list[Any], shape: Any, variable: Any) -> bool:
    *outer, last = [
        index
        for index, extent in zip(indices, shape, strict=True)
        if getattr(extent, "value", 0) != 1 or _uses(index, variable)
    ]
    scaled = any(_uses(product, variable) for product in nodes_of(last, tvm.tirx.Mul))
    return not scaled and not any(_uses(index, variable) for index in outer)


def _uses(expression: Any, variable: Any) -> bool:
    return any(variable.same_as(other) for other in nodes_of(expression, tvm.ir.Var))


def nodes_of(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
