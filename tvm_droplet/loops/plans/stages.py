"""A kernel as the stages that a plan schedules."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize, Schedule

from ..inlining import inline_cheap_blocks
from ..loop_nest import LoopNest, is_scheduled, leaf_blocks, repackable_tensors

_MOST_STAGES = 12  # each adds coordinates, and more would be beyond any budget of trials


@dataclass(frozen=True)
class Stage:
    """A block that is left when the cheap ones are inlined."""

    nest: LoopNest
    is_output: bool
    epilogue: LoopNest | None  # the element-wise block that turns its sums into the kernel's output
    readers: tuple[tuple[int, int], ...]  # the stages that read it, and as which operand
    inputs: tuple[int, ...]  # its operands that are the kernel's parameters, and keep their layout


def stages_of(mod: tvm.IRModule, *, may_repack: bool = True) -> list[Stage]:
    """Producers come first. There are none for a kernel that is no series of plain loop nests.

    Unless it `may_repack` them, constant weights keep their layout as any other operand does.
    """
    if [name.name_hint for name in mod.get_global_vars()] != ["main"]:
        return []
    func = mod["main"]
    if is_scheduled(func) or not isinstance(func.body, SBlockRealize):
        return []
    body = func.body.block.body
    if not all(map(_is_plain, body.seq if isinstance(body, tirx.SeqStmt) else [body])):
        return []
    schedule = Schedule(mod, error_render_level="none")
    inline_cheap_blocks(schedule)
    blocks = list(map(schedule.get, leaf_blocks(schedule)))
    nests = [
        LoopNest(block, repackable_tensors(block, schedule.mod) if may_repack else ())
        for block in blocks
    ]
    names = {nest.name for nest in nests}
    if not len(nests) == len(names) <= _MOST_STAGES or _overwrites(nests):
        return []

    def is_parameter(tensor: tirx.Var) -> bool:
        return any(map(tensor.same_as, schedule.mod["main"].params))

    epilogue = nests.pop() if _ends_in_epilogue(nests, is_parameter) else None
    return [
        Stage(
            nest,
            is_output=nest is nests[-1] or is_parameter(_written(nest)),
            epilogue=epilogue if nest is nests[-1] else None,
            readers=tuple(
                (index, operand)
                for index, other in enumerate(nests)
                for operand, read in enumerate(other.block.reads)
                if other is not nest and read.source.same_as(_written(nest))
            ),
            inputs=tuple(
                operand
                for operand, read in enumerate(nest.block.reads)
                if is_parameter(read.source) and not nest.is_repackable(operand)
            ),
        )
        for nest in nests
    ]


def _is_plain(statement: tirx.Stmt) -> bool:
    """One loop of known length for each axis, around one store that fills its tensor."""
    loops = []
    while isinstance(statement, tirx.For):
        loops.append(statement)
        statement = statement.body
    if not isinstance(statement, SBlockRealize) or len(loops) != len(statement.iter_values):
        return False
    block, nest = statement.block, LoopNest(statement.block)
    return (
        isinstance(block.body, tirx.BufferStore)
        and getattr(statement.predicate, "value", False)
        and len(nest.spatial) + len(nest.reduced) == len(loops)
        and bool(nest.reduced) == (block.init is not None)
        and [getattr(loop.extent, "value", 0) for loop in loops] == nest.extents
        and all(getattr(loop.min, "value", None) == 0 for loop in loops)
        and all(isinstance(at, tvm.ir.Var | tirx.IntImm) for at in block.body.indices)
        and not _starts_a_sum_from_a_number(block)
        and nest.iterations > 0
        and not nest.starts_from_its_output
        and not (nest.reduced and str(block.body.buffer.dtype) == "bool")  # no vector holds those
        and all(
            value.same_as(loop.loop_var) or extent == 1
            for value, loop, extent in zip(statement.iter_values, loops, nest.extents, strict=True)
        )
        and [nest.extents[i] for i in nest.long(nest.spatial)]
        == [int(n) for n in _written(nest).shape if int(n) > 1]
    )


def _starts_a_sum_from_a_number(block: SBlock) -> bool:
    """Other than 0. TVM cannot give such a sum partial results."""
    start = block.init.value if isinstance(block.init, tirx.BufferStore) else None
    is_number = isinstance(start, tirx.FloatImm | tirx.IntImm) and start.value != 0
    return is_number and isinstance(block.body.value, tirx.Add)


def _overwrites(nests: list[LoopNest]) -> bool:
    """Whether a tensor is written twice, or after it has been read."""
    touched: list[tirx.Var] = []
    for nest in nests:
        touched += [read.source for read in nest.block.reads]
        if any(map(_written(nest).same_as, touched)):
            return True
        touched.append(_written(nest))
    return False


def _ends_in_epilogue(nests: list[LoopNest], is_parameter: Callable[[tirx.Var], bool]) -> bool:
    if len(nests) < 2 or nests[-1].reduced or not nests[-2].reduced:
        return False
    sums, last = nests[-2:]
    inner = [i for i, read in enumerate(last.block.reads) if not is_parameter(read.source)]
    if [last.block.reads[i].source.same_as(_written(sums)) for i in inner] != [True]:
        return False
    own = [last.block.iter_vars[axis].var for axis in last.long(last.spatial)]
    shape = list(map(int, _written(sums).shape))
    loads = [
        [i for i, n in zip(load, shape, strict=True) if n > 1] for load in last.indices(inner[0])
    ]
    return last.iterations == sums.outputs and all(tvm_ffi.structural_equal(own, x) for x in loads)


def _written(nest: LoopNest) -> tirx.Var:
    return nest.block.writes[0].source
