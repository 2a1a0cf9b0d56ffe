"""What a block's loops do: the one analysis under the schedules, the search and the check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize, Schedule
from tvm.s_tir.schedule import SBlockRV

STRUCTURE = "meta_schedule.tiling_structure"


@dataclass(frozen=True)
class Loop:
    """How one axis of a block walks through the tensors that the block reads."""

    nest: "LoopNest"
    is_reduction: bool
    reads: frozenset[int]  # the positions of the operands that it indexes
    strided_reads: frozenset[int]  # those among them where its steps are not adjacent in memory
    crosses_rows: bool  # in any read; if not, it only skips elements


class LoopNest:
    """One block. Its axes go by position. `repackable` operands can be given any layout."""

    def __init__(self, block: SBlock, repackable: Sequence[Any] = ()) -> None:
        self.block, self.name, self._repackable = block, str(block.name_hint), repackable
        self.structure = str(block.annotations.get(STRUCTURE, ""))  # of its tiles, as "SSRSRS"
        self.operands = len(block.reads)
        written = [tvm.DataType(str(region.source.dtype)).bits for region in block.writes]
        self.element_bits = int(written[0]) if written else 32
        axes = list(block.iter_vars)
        self.extents = [int(getattr(axis.dom.extent, "value", 1)) for axis in axes]
        self.spatial = [i for i, axis in enumerate(axes) if axis.iter_type == axis.DataPar]
        self.reduced = [i for i, axis in enumerate(axes) if axis.iter_type == axis.CommReduce]
        self.iterations = math.prod(self.extents)
        self.outputs = math.prod(self.extents[i] for i in self.spatial)
        self.terms = math.prod(self.extents[i] for i in self.reduced)  # in each output

    @property
    def factors(self) -> list[tirx.Var]:
        """The two tensors of a sum of products, as in a convolution or a matmul; otherwise none."""
        if not self.reduced or not isinstance(self.block.body, tirx.BufferStore):
            return []
        total = self.block.body.value
        if not isinstance(total, tirx.Add) or not isinstance(product := _uncast(total.b), tirx.Mul):
            return []
        loads = [_uncast(product.a), _uncast(product.b)]
        is_plain = all(isinstance(load, tvm.ir.TensorLoad) for load in loads)
        return [load.source for load in loads] if is_plain else []

    @property
    def row_axis(self) -> int | None:
        """The innermost reduction, if it runs along adjacent memory and nothing else indexes it."""
        for position in self.long(self.reduced)[-1:]:
            loop, variable = self.loop(position), self.block.iter_vars[position].var
            indices = [span.min for read in self.block.reads for span in read.region]
            if not loop.strided_reads and any(map(variable.same_as, indices)):
                return position
        return None

    def long(self, positions: Sequence[int]) -> list[int]:
        """Those of these axes that have more than one step."""
        return [position for position in positions if self.extents[position] > 1]

    def loop(self, position: int) -> Loop:
        axis = self.block.iter_vars[position]
        reads, strided, crosses_rows = set(), set(), False
        for operand, access in enumerate(self.block.reads):
            spans = zip(access.region, access.source.shape, strict=True)
            steps = [(span.min, uses(span.min, axis.var), extent) for span, extent in spans]
            if not any(is_used for _, is_used, _ in steps):
                continue
            reads.add(operand)
            if not any(map(access.source.same_as, self._repackable)):
                *outer, last = [(i, used) for i, used, n in steps if used or not _is_one(n)]
                crosses = any(is_used for _, is_used in outer)
                crosses_rows |= crosses
                if crosses or any(uses(term, axis.var) for term in nodes_of(last[0], tirx.Mul)):
                    strided.add(operand)
        is_reduction = axis.iter_type == axis.CommReduce
        return Loop(self, is_reduction, frozenset(reads), frozenset(strided), crosses_rows)


def nests_of(func: tirx.PrimFunc) -> list[LoopNest]:
    return [LoopNest(block) for block in nodes_of(func.body, SBlock)]


def is_scheduled(func: tirx.PrimFunc) -> bool:
    kinds = {loop.kind for loop in nodes_of(func.body, tirx.For)}
    return bool(func.attrs.get("tirx.is_scheduled") or kinds - {tirx.ForKind.SERIAL})


def leaf_blocks(schedule: Schedule) -> list[SBlockRV]:
    """The blocks under the root, producers first."""
    body = schedule.mod["main"].body
    if not isinstance(body, SBlockRealize):
        return []
    return list(schedule.get_child_blocks(schedule.get_sblock(body.block.name_hint)))


def opaque_block(name: str, body: tirx.Stmt) -> SBlockRealize:
    """A block without axes, as a kernel's root is."""
    return SBlockRealize([], True, SBlock([], [], [], name, body))


def is_plain_nest(schedule: Schedule, block: SBlockRV) -> bool:
    """Whether the block has one loop for each axis, all of known length."""
    loops = [schedule.get(loop).extent for loop in schedule.get_loops(block)]
    axes = [axis.dom.extent for axis in schedule.get(block).iter_vars]
    return len(loops) == len(axes) and all(isinstance(n, tirx.IntImm) for n in loops + axes)


def repackable_tensors(block: SBlock, mod: tvm.IRModule) -> list[Any]:
    """The weights whose layout MetaSchedule may choose, to suit the tiles."""
    tensors = list(block.annotations.get("layout_free_placeholders", []))
    for func in mod.functions.values():
        tensors += [func.params[int(i)] for i in func.attrs.get("layout_free_buffers", [])]
    return tensors


def tensor_dtypes(func: tirx.PrimFunc) -> set[str]:
    """The types of the parameters and of every intermediate tensor."""
    stored = [store.buffer for store in nodes_of(func.body, tirx.BufferStore)]
    return {str(tensor.dtype) for tensor in [*func.params, *stored]}


def uses(expression: Any, variable: Any) -> bool:
    return any(map(variable.same_as, nodes_of(expression, tvm.ir.Var)))


def nodes_of(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def _is_one(extent: tirx.Expr) -> bool:
    return getattr(extent, "value", None) == 1


def _uncast(value: tirx.Expr) -> tirx.Expr:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value
