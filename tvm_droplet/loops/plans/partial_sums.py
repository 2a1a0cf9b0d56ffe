"""Give a reduction results of its own in each job, and in each lane of a vector."""

from collections.abc import Iterator

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from ...cpu.cpu import Cpu
from ..loop_nest import LoopNest
from ..registers import LEAST_LANES
from .loops import own_loops
from .plan import BESIDE, ROOT, WHOLE, Tiling, along_memory

Tiled = tuple[SBlockRV, Tiling]


def factored(schedule: Schedule, block: SBlockRV, tiling: Tiling, cpu: Cpu) -> list[Tiled]:
    """The block, after the blocks of its partial results."""
    nest = LoopNest(schedule.get(block))
    if shared := [axis for axis in nest.reduced if tiling.jobs[axis] > 1]:
        loop, inner = own_loops(schedule, block)[shared[0]], _of_partial(tiling, nest)
        partial = schedule.rfactor(schedule.split(loop, [tiling.jobs[shared[0]], None])[0], 0)
        inner = inner._replace(place=ROOT, jobs=(WHOLE, *inner.jobs[1:]), order=(0, *inner.order))
        total = along_memory(LoopNest(schedule.get(block)), tiling.place, cpu, jobs=1)
        return [*factored(schedule, partial, inner, cpu), (block, total)]
    if tiling.vector in nest.reduced:
        return _in_lanes(schedule, block, tiling, cpu)
    return [(block, tiling)]


def _in_lanes(schedule: Schedule, block: SBlockRV, tiling: Tiling, cpu: Cpu) -> list[Tiled]:
    nest, width = LoopNest(schedule.get(block)), tiling.tile[tiling.vector]
    has_channels, inner = nest.channels_of(tiling.vector) is not None, _of_partial(tiling, nest)
    _, lanes = schedule.split(own_loops(schedule, block)[tiling.vector], [None, width])
    partial = schedule.rfactor(lanes, factor_axis=-2 if has_channels else -1)
    inner = inner._replace(vector=0, tile=(width, *tiling.tile), order=(*inner.order, 0))
    blocks = [(partial, inner), *([] if has_channels else _folded(schedule, block, width, cpu))]
    blocks[-1] = blocks[-1][0], blocks[-1][1]._replace(place=WHOLE)
    if nest.extents[tiling.vector] % width:
        # TVM would drop the test for the row's end if it moved the block.
        blocks[0] = partial, inner._replace(place=ROOT)
    return [*blocks, (block, _of_total(tiling, nest))]


def _folded(schedule: Schedule, block: SBlockRV, width: int, cpu: Cpu) -> Iterator[Tiled]:
    """Fold the lanes into fewer. One by one, they would take longer than a short row does."""
    for size in (cpu.lanes(), LEAST_LANES):
        if width > size and width % size == 0:
            _, lanes = schedule.split(own_loops(schedule, block)[0], [None, size])
            folded, width = schedule.rfactor(lanes, -1), size
            nest = LoopNest(schedule.get(folded))
            ones, order = (1,) * len(nest.extents), (*nest.long(nest.spatial[1:]), 0)
            yield folded, Tiling(BESIDE, 0, (size, *ones[1:]), ones, order)


def _of_partial(tiling: Tiling, nest: LoopNest) -> Tiling:
    """The block of partial results has one more axis, its first."""
    return tiling._replace(
        place=BESIDE,
        vector=tiling.vector + 1,
        tile=(1, *tiling.tile),
        jobs=(1, *(1 if axis in nest.reduced else n for axis, n in enumerate(tiling.jobs))),
        order=tuple(axis + 1 for axis in tiling.order),
    )


def _of_total(tiling: Tiling, nest: LoopNest) -> Tiling:
    """The block that sums them has one reduction, and then the spatial axes."""
    tile, jobs = ((1, *(sizes[i] for i in nest.spatial)) for sizes in (tiling.tile, tiling.jobs))
    order = tuple(1 + nest.spatial.index(axis) for axis in tiling.order)
    return tiling._replace(vector=-1, tile=tile, jobs=jobs, order=order, depth=WHOLE, unroll=1)
