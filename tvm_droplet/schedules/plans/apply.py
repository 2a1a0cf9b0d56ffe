"""Turn a plan into a schedule. Only stock primitives are used, so any TVM replays the trace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..inlining import inline_cheap_blocks
from ..loop_nest import LoopNest
from ..registers import LEAST_LANES, VectorUnit
from .layouts import lanes_last
from .loops import TiledLoops, mark_loops, nest_loops, own_loops, partition
from .plan import BESIDE, INLINE, WHOLE, Tiling
from .stages import Stage

_ROOT = -WHOLE  # as a place


class _Block(NamedTuple):
    handle: SBlockRV
    tiling: Tiling
    is_output: bool = False
    epilogue: LoopNest | None = None


def apply_plan(
    schedule: Schedule, stages: Sequence[Stage], plan: Sequence[Tiling], unit: VectorUnit
) -> None:
    """It raises as TVM's primitives do if the plan does not fit the kernel."""
    inline_cheap_blocks(schedule)
    blocks: list[_Block] = []
    for stage, tiling in zip(stages, plan, strict=True):
        handle = schedule.get_sblock(stage.nest.name)
        if tiling.place == INLINE:
            schedule.compute_inline(handle)
            continue
        blocks += _copies(schedule, handle, stage, tiling, unit)
        *partial, last = _factored(schedule, handle, tiling, unit)
        blocks += [*partial, last._replace(is_output=stage.is_output, epilogue=stage.epilogue)]
    nested, parallel = _nest_all(schedule, blocks)
    for loop in parallel:
        schedule.parallel(loop)
    partitioned = [
        mark_loops(schedule, loops, unit.lanes(_bits(schedule, loops))) for loops in nested
    ]
    partition(schedule, list(itertools.chain(*partitioned)))
    for loops in nested:
        if loops.first_reduction is not None:
            schedule.decompose_reduction(loops.block, loops.first_reduction)


def _nest_all(schedule: Schedule, blocks: list[_Block]) -> tuple[list[TiledLoops], list[LoopRV]]:
    """Consumers first, each block under the levels that all its consumers share."""
    nested, parallel = [], []
    paths: dict[str, tuple[int, list[LoopRV]]] = {}  # a block's levels, and how many it inherits
    for handle, tiling, is_output, epilogue in reversed(blocks):
        consumers = [] if is_output else schedule.get_consumers(handle)
        theirs = [paths[schedule.get(consumer).name_hint] for consumer in consumers]
        levels = zip(*(path for _, path in theirs), strict=False)
        shared = [x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]
        path = shared[: max(max((depth for depth, _ in theirs), default=0) + tiling.place, 0)]
        writer = _writer(schedule, handle, epilogue) if is_output else None
        lanes_last(schedule, handle, tiling.vector)
        if path:
            schedule.compute_at(handle, path[-1], preserve_unit_loops=True)
            tiling = tiling._replace(jobs=(1,) * len(tiling.jobs))
        nested.append(loops := nest_loops(schedule, handle, tiling))
        paths[schedule.get(handle).name_hint] = len(path), path + loops.levels
        if not path and int(schedule.get(loops.levels[0]).extent) > 1:
            parallel.append(loops.levels[0])
        if writer:
            nested.append(_store_results(schedule, writer, loops, tiling))
    return nested, parallel


def _writer(schedule: Schedule, block: SBlockRV, epilogue: LoopNest | None) -> SBlockRV | None:
    """The block that takes a reduction's results out of their registers."""
    if epilogue:
        return schedule.get_sblock(epilogue.name)
    return (
        schedule.cache_write(block, 0, "global") if LoopNest(schedule.get(block)).reduced else None
    )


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
    schedule: Schedule, block: SBlockRV, stage: Stage, tiling: Tiling, unit: VectorUnit
) -> Iterator[_Block]:
    for operand, place in zip(stage.inputs, tiling.copies, strict=True):
        if place != INLINE:
            # Inlining and earlier copies may have moved the operand.
            sources = [read.source.name for read in schedule.get(block).reads]
            position = sources.index(stage.nest.block.reads[operand].source.name)
            copy = schedule.cache_read(block, position, "global")
            yield _Block(copy, _along_memory(schedule, copy, place, unit, is_shared=True))


def _factored(
    schedule: Schedule, block: SBlockRV, tiling: Tiling, unit: VectorUnit
) -> list[_Block]:
    """The block, after those of its partial results: in each job, and then in each lane."""
    nest, loops = LoopNest(schedule.get(block)), own_loops(schedule, block)
    shared = [axis for axis in nest.reduced if tiling.jobs[axis] > 1]
    if not shared and tiling.vector not in nest.reduced:
        return [_Block(block, tiling)]
    # The block of partial results has one more axis, its first.
    inner = tiling._replace(
        place=BESIDE,
        vector=tiling.vector + 1,
        tile=(1, *tiling.tile),
        jobs=(1, *(1 if axis in nest.reduced else n for axis, n in enumerate(tiling.jobs))),
        order=tuple(axis + 1 for axis in tiling.order),
    )
    if shared:
        part, _ = schedule.split(loops[shared[0]], [tiling.jobs[shared[0]], None])
        partial = schedule.rfactor(part, factor_axis=0)
        inner = inner._replace(place=_ROOT, jobs=(WHOLE, *inner.jobs[1:]), order=(0, *inner.order))
        total = _Block(block, _along_memory(schedule, block, tiling.place, unit))
        return [*_factored(schedule, partial, inner, unit), total]
    width, has_channels = tiling.tile[tiling.vector], nest.channels_of(tiling.vector) is not None
    _, lanes = schedule.split(loops[tiling.vector], [None, width])
    partial = schedule.rfactor(lanes, factor_axis=-2 if has_channels else -1)
    inner = inner._replace(vector=0, tile=(width, *tiling.tile), order=(*inner.order, 0))
    blocks = [
        _Block(partial, inner),
        *([] if has_channels else _folded(schedule, block, width, unit)),
    ]
    blocks[-1] = _Block(blocks[-1].handle, blocks[-1].tiling._replace(place=WHOLE))
    if nest.extents[tiling.vector] % width:
        # TVM would drop the test for the row's end if it moved the block.
        blocks[0] = _Block(partial, inner._replace(place=_ROOT))
    total = tiling._replace(vector=-1, depth=WHOLE, unroll=1)
    return [*blocks, _Block(block, _renumbered(schedule, block, total, nest))]


def _folded(schedule: Schedule, block: SBlockRV, width: int, unit: VectorUnit) -> Iterator[_Block]:
    """Fold the lanes into fewer. One by one, they would take longer than a short row does."""
    for size in (unit.lanes(), LEAST_LANES):
        if width > size and width % size == 0:
            lanes = own_loops(schedule, block)[0]
            folded, width = schedule.rfactor(schedule.split(lanes, [None, size])[1], -1), size
            yield _Block(folded, _folding(schedule, folded, size))


def _folding(schedule: Schedule, block: SBlockRV, width: int) -> Tiling:
    nest = LoopNest(schedule.get(block))
    ones = (1,) * len(nest.extents)
    return Tiling(BESIDE, 0, (width, *ones[1:]), ones, (*nest.long(nest.spatial[1:]), 0))


def _renumbered(schedule: Schedule, block: SBlockRV, tiling: Tiling, former: LoopNest) -> Tiling:
    """For the block that sums partial results, which has its one reduction first."""
    nest = LoopNest(schedule.get(block))
    new = dict(zip(former.spatial, nest.spatial, strict=True))
    old = {position: axis for axis, position in new.items()}
    tile, jobs = (
        tuple(sizes[old[i]] if i in old else 1 for i in range(len(nest.extents)))
        for sizes in (tiling.tile, tiling.jobs)
    )
    return tiling._replace(tile=tile, jobs=jobs, order=tuple(new[axis] for axis in tiling.order))


def _along_memory(
    schedule: Schedule, block: SBlockRV, place: int, unit: VectorUnit, *, is_shared: bool = False
) -> Tiling:
    """For a block that does little but move data."""
    nest = LoopNest(schedule.get(block))
    long, axes = tuple(nest.long(nest.spatial)), range(len(nest.extents))
    tile = tuple(unit.lanes(nest.element_bits) if i in long[-1:] else 1 for i in axes)
    jobs = tuple(unit.cores if is_shared and place == BESIDE and i in long[:1] else 1 for i in axes)
    return Tiling(place, (-1, *long)[-1], tile, jobs, long)


def _bits(schedule: Schedule, loops: TiledLoops) -> int:
    return LoopNest(schedule.get(loops.block)).element_bits
