"""The loops of one block under a `Tiling`: first their nesting, and last how they run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.s_tir import SBlockRealize, Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..loop_nest import LoopNest, nodes_of, uses
from ..registers import is_power_of_two
from .plan import Tiling, cut, inner_steps

# TVM then splits a loop into the steps where a condition is sure to hold, and the rest.
PARTITION = "pragma_loop_partition_hint"


@dataclass(eq=False)
class TiledLoops:
    """Other blocks may move under its `levels`, until `mark_loops` is called."""

    block: SBlockRV
    levels: list[LoopRV]  # the jobs', the last of the passes', and then those over tiles
    first_reduction: LoopRV | None
    has_passes: bool
    unrolled: list[LoopRV]
    vector: LoopRV | None
    vector_extent: int  # of the block's whole axis, or 1 if a reduction's end cuts it anywhere
    partitioned: list[LoopRV]


def nest_loops(schedule: Schedule, block: SBlockRV, tiling: Tiling) -> TiledLoops:
    nest, loops = LoopNest(schedule.get(block)), own_loops(schedule, block)
    lengths = {axis: schedule.get(loop).extent for axis, loop in loops.items()}
    if not all(isinstance(length, tirx.IntImm) for length in lengths.values()):
        raise RuntimeError("each tile of the consumer needs another amount of this block")
    extents = {axis: int(length) for axis, length in lengths.items()}
    jobs = [loops[axis] for axis in nest.spatial if axis not in tiling.order]
    tiles, inner, partitioned = [], {}, []
    for axis in tiling.order:
        parts, each, size = cut(extents[axis], tiling.tile[axis], tiling.jobs[axis])
        is_clipped = bool(_tests(schedule, block, loops[axis]))
        # In two steps, so that a short last job needs a test for each tile and not for each lane.
        outer, inner[axis] = schedule.split(loops[axis], [None, size])
        job, tile = schedule.split(outer, [parts, each])
        jobs.append(job)
        tiles.append(tile)
        if tiling.peel or is_clipped or extents[axis] % size:
            partitioned.append(tile)
    reduced = {loops[axis]: extents[axis] for axis in loops if axis in nest.reduced}
    passes, steps, unrolled = _split_reduction(schedule, reduced, tiling)
    vector, first = inner.pop(tiling.vector, None), [*passes, *steps, *unrolled, None][0]
    lanes, length = [vector] if vector else [], nest.extents[tiling.vector] if vector else 1
    if short := [x for x in (*passes, *steps, *unrolled) if _tests(schedule, block, x)]:
        # Partial results of a row with a short last vector. TVM cannot split off their first value.
        partitioned, first, length = partitioned + short, None, 1
    channels = nest.channels_of(tiling.vector) if vector else None
    if channels is not None and tiling.tile[channels] == nest.extents[channels]:
        lanes, length = [*lanes, inner.pop(channels)], length * nest.extents[channels]
    unrolled += [inner[axis] for axis in sorted(inner)]
    if len(order := [*jobs, *passes, *tiles, *steps, *unrolled, *lanes]) > 1:
        schedule.reorder(*order)
    vector = schedule.fuse(*lanes) if len(lanes) > 1 else vector
    job = schedule.fuse(*jobs) if jobs else schedule.add_unit_loop([*order, block][0])
    levels = [job, [job, *passes][-1], *tiles]
    return TiledLoops(block, levels, first, bool(passes), unrolled, vector, length, partitioned)


def mark_loops(
    schedule: Schedule, loops: TiledLoops, lanes: int, partitioned: Sequence[LoopRV]
) -> list[LoopRV]:
    """Unroll and vectorise the tile. Returns more loops to `partition`, which must come last."""
    for loop in loops.unrolled:
        if int(schedule.get(loop).extent) > 1:
            schedule.unroll(loop)
    if loops.vector is None or (width := int(schedule.get(loops.vector).extent)) == 1:
        return []
    pieces, tests = [loops.vector], _tests(schedule, loops.block, loops.vector)
    # LLVM keeps only vectors that fit a register, or whose length is a power of two, in registers.
    if width > lanes and (tests or not is_power_of_two(width)):
        pieces = list(schedule.split(loops.vector, [None, lanes]))
        schedule.unroll(pieces[0])
    schedule.vectorize(pieces[-1])
    has_short_piece = (tests and loops.vector_extent % lanes) or (pieces[1:] and width % lanes)
    # A vector can only be cut at a fixed place, and a partition follows every test that it finds.
    if not has_short_piece or LoopNest(schedule.get(loops.block)).branches:
        return []
    fixed = set(map(schedule.get_sref, [*partitioned, *pieces]))
    others = [x for x in schedule.get_loops(loops.block) if schedule.get_sref(x) not in fixed]
    running = [x.loop_var for x in map(schedule.get, others) if int(x.extent) > 1]
    return [] if any(uses(test, variable) for test in tests for variable in running) else pieces


def partition(schedule: Schedule, loops: Sequence[LoopRV]) -> None:
    for loop in loops:
        schedule.annotate(loop, PARTITION, 1)


def own_loops(schedule: Schedule, block: SBlockRV) -> dict[int, LoopRV]:
    """The loop of each axis, for a block whose loops are not split yet."""
    statement = schedule.get(block)
    count = len(statement.iter_vars)
    loops = schedule.get_loops(block)[-count:] if count else []
    if not loops:
        return {}
    (realize,) = nodes_of(schedule.get(loops[-1]), SBlockRealize)
    found = {}
    for position, loop in enumerate(loops):
        variable = schedule.get(loop).loop_var
        axes = (i for i, value in enumerate(realize.iter_values) if uses(value, variable))
        found[next(axes, position)] = loop
    return found


def _split_reduction(
    schedule: Schedule, extents: Mapping[LoopRV, int], tiling: Tiling
) -> tuple[list[LoopRV], list[LoopRV], list[LoopRV]]:
    """Into the loops over passes, those within a pass, and those to unroll."""
    kinds: tuple[list[LoopRV], list[LoopRV], list[LoopRV]] = [], [], []
    depths = inner_steps(list(extents.values()), tiling.depth)
    sizes = zip(extents.items(), depths, inner_steps(depths, tiling.unroll), strict=True)
    for (loop, extent), depth, unroll in sizes:
        factors = enumerate((extent // depth, depth // unroll, unroll))
        parts = {kind: factor for kind, factor in factors if factor > 1} or {1: 1}
        pieces = schedule.split(loop, list(parts.values())) if len(parts) > 1 else [loop]
        for kind, piece in zip(parts, pieces, strict=True):
            kinds[kind].append(piece)
    return kinds


def _tests(schedule: Schedule, block: SBlockRV, loop: LoopRV) -> list[tirx.Expr]:
    """The comparisons by which the block skips some steps of the loop."""
    statement, own = schedule.get(loop), schedule.get(block)
    realize = next(r for r in nodes_of(statement, SBlockRealize) if r.block.same_as(own))
    tests = nodes_of(realize.predicate, (tirx.LT, tirx.LE, tirx.GT, tirx.GE))
    return [test for test in tests if uses(test, statement.loop_var)]
