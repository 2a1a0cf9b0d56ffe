"""Turn a plan into a schedule. Only stock primitives are used, so any TVM replays the trace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tvm
from tvm.s_tir import Schedule, StmtSRef
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ...cpu.cpu import Cpu
from ..inlining import inline_cheap_blocks
from ..loop_nest import LoopNest
from .layouts import lanes_last
from .loops import TiledLoops, mark_loops, nest_loops, partition
from .partial_sums import factored
from .plan import BESIDE, INLINE, Tiling, along_memory
from .stages import Stage

# Python's checks of the arguments' types would take half of a plan's time.
_Unchecked = type(
    "_Unchecked",
    (Schedule,),
    {name: x.__wrapped__ for name, x in vars(Schedule).items() if hasattr(x, "__wrapped__")},
)


class _Block(NamedTuple):
    handle: SBlockRV
    tiling: Tiling
    is_output: bool = False
    epilogue: LoopNest | None = None


def quick_schedule(mod: tvm.IRModule) -> Schedule:
    """A new schedule, whose primitives check no argument's type and word no error."""
    return _Unchecked(mod, seed=1, error_render_level="none")


def apply_plan(
    schedule: Schedule, stages: Sequence[Stage], plan: Sequence[Tiling], cpu: Cpu
) -> None:
    """It raises as TVM's primitives do if the plan does not fit the kernel."""
    inline_cheap_blocks(schedule)
    blocks: list[_Block] = []
    for stage, tiling in zip(stages, plan, strict=True):
        handle = schedule.get_sblock(stage.nest.name)
        if tiling.place == INLINE:
            schedule.compute_inline(handle)
            continue
        blocks += _copies(schedule, handle, stage, tiling, cpu)
        blocks += itertools.starmap(_Block, factored(schedule, handle, tiling, cpu))
        blocks[-1] = blocks[-1]._replace(is_output=stage.is_output, epilogue=stage.epilogue)
    nested, parallel = _nest_all(schedule, blocks)
    for loop in parallel:
        schedule.parallel(loop)
    outer = [loop for loops in nested for loop in loops.partitioned]
    inner = [mark_loops(schedule, x, cpu.lanes(_bits(schedule, x)), outer) for x in nested]
    sums = [loops for loops in nested if loops.first_reduction is not None]
    for loops in sums:
        if loops.has_passes:
            _clear_plainly(schedule, loops)
    partition(schedule, list(itertools.chain(outer, *inner)))
    for loops in sums:
        if not loops.has_passes:
            schedule.decompose_reduction(loops.block, loops.first_reduction)


def _clear_plainly(schedule: Schedule, sums: TiledLoops) -> None:
    """A whole job's sums, in one long loop. LLVM would write out short ones, for ten seconds."""
    first = schedule.get_loops(schedule.decompose_reduction(sums.block, sums.first_reduction))
    shared = set(map(schedule.get_sref, schedule.get_loops(sums.block)))
    if len(own := [loop for loop in first if schedule.get_sref(loop) not in shared]) > 2:
        schedule.fuse(*own[:-1])


def _nest_all(schedule: Schedule, blocks: list[_Block]) -> tuple[list[TiledLoops], list[LoopRV]]:
    """Consumers first, each block under the levels that all its consumers share."""
    nested, parallel = [], []
    paths: dict[
        StmtSRef, tuple[int, list[LoopRV]]
    ] = {}  # how many levels a block inherits; all of them
    for handle, tiling, is_output, epilogue in reversed(blocks):
        consumers = [] if is_output else schedule.get_consumers(handle)
        theirs = [paths[schedule.get_sref(consumer)] for consumer in consumers]
        levels = zip(*(path for _, path in theirs), strict=False)
        shared = [x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]
        path = shared[: max(max((depth for depth, _ in theirs), default=0) + tiling.place, 0)]
        writer = _writer(schedule, handle, epilogue) if is_output else None
        lanes_last(schedule, handle, tiling.vector)
        if path:
            schedule.compute_at(handle, path[-1], preserve_unit_loops=True)
            tiling = tiling._replace(jobs=(1,) * len(tiling.jobs))
        nested.append(loops := nest_loops(schedule, handle, tiling))
        paths[schedule.get_sref(handle)] = len(path), path + loops.levels
        if not path and int(schedule.get(loops.levels[0]).extent) > 1:
            parallel.append(loops.levels[0])
        if writer:
            nested.append(_store_results(schedule, writer, loops, tiling))
    return nested, parallel


def _writer(schedule: Schedule, block: SBlockRV, epilogue: LoopNest | None) -> SBlockRV | None:
    """The block that takes a reduction's results out of their registers."""
    if epilogue:
        return schedule.get_sblock(epilogue.name)
    has_sums = LoopNest(schedule.get(block)).reduced
    return schedule.cache_write(block, 0, "global") if has_sums else None


def _store_results(
    schedule: Schedule, writer: SBlockRV, sums: TiledLoops, tiling: Tiling
) -> TiledLoops:
    level = sums.levels[0 if sums.has_passes else -1]
    schedule.reverse_compute_at(writer, level, preserve_unit_loops=True)
    nest, source = LoopNest(schedule.get(writer)), LoopNest(schedule.get(sums.block))
    long = nest.long(nest.spatial)
    sizes = dict(zip(long, (tiling.tile[i] for i in source.long(source.spatial)), strict=True))
    lanes = long[-2:] if long[1:] and nest.channels_of(long[-2]) is not None else long[-1:]
    unrolled = long if tiling.unroll_stores else lanes
    tile = tuple(sizes[axis] if axis in unrolled else 1 for axis in nest.spatial)
    stores = Tiling(BESIDE, (*lanes, -1)[0], tile, (1,) * len(tile), tuple(long))
    return nest_loops(schedule, writer, stores)


def _copies(
    schedule: Schedule, block: SBlockRV, stage: Stage, tiling: Tiling, cpu: Cpu
) -> Iterator[_Block]:
    for operand, place in zip(stage.inputs, tiling.copies, strict=True):
        if place != INLINE:
            # Inlining and earlier copies may have moved the operand.
            sources = [read.source.name for read in schedule.get(block).reads]
            position = sources.index(stage.nest.block.reads[operand].source.name)
            copy = schedule.cache_read(block, position, "global")
            yield _Block(copy, along_memory(LoopNest(schedule.get(copy)), place, cpu, cpu.cores))


def _bits(schedule: Schedule, loops: TiledLoops) -> int:
    return LoopNest(schedule.get(loops.block)).element_bits
