"""A CPU's schedule for what no plan serves: sizes that vary, and kernels that are no plain nests.

Each block is scheduled alone, by the first rule that fits it.
"""

import contextlib
from collections.abc import Sequence
from functools import partial

import tvm
from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..cpu.cpu import Cpu
from ..shapes.sizes import is_ranged, vars_of
from .inlining import inline_cheap_blocks
from .loop_nest import LoopNest, is_plain_nest, leaf_blocks, nodes_of
from .plans.cheapest import VECTOR_CYCLES
from .registers import LEAST_LANES, RegisterTile

_TALLEST = 14  # of a register tile: more rows take longer to compile, and are no faster
_VARYING_HEIGHT = 4  # of a tile whose rows vary: low, so that little is left over at the end


class _DoesNotFit(Exception):
    """The rule is not meant for this block."""


def block_by_block(func: tirx.PrimFunc, cpu: Cpu) -> Schedule:
    """Every step is a schedule primitive that checks its own preconditions."""
    schedule = Schedule(tvm.IRModule({"main": func}), error_render_level="none")
    inline_cheap_blocks(schedule)
    # A rule returns the names of the other blocks that it has scheduled along with its own.
    rules = _across_rows, partial(_tile, epilogue=True), _tile, _parallel_only
    blocks = [block for block in leaf_blocks(schedule) if is_plain_nest(schedule, block)]
    done: set[str] = set()
    refusals: list[type[Exception]] = [ScheduleError, _DoesNotFit]
    if vars_of(schedule.mod["main"]):
        refusals.append(RuntimeError)  # a primitive fails so on a formula that it cannot simplify
    for nest in [LoopNest(schedule.get(block)) for block in blocks]:
        if nest.name in done or not nest.block.writes or not nest.iterations:
            continue
        # TVM cannot keep the partial results of a boolean reduction in vectors.
        is_boolean = nest.reduced and str(nest.block.writes[0].source.dtype) == "bool"
        is_scalar = is_boolean or nest.starts_from_its_output or _would_lose_a_name(nest)
        for rule in [_parallel_only] if is_scalar else rules:
            attempt = schedule.copy()
            with contextlib.suppress(*refusals):
                done.update(rule(attempt, attempt.get_sblock(nest.name), nest, cpu))
                schedule = attempt
                break
    return schedule


def _would_lose_a_name(nest: LoopNest) -> bool:
    """TVM miscompiles a vector whose named values have a function that it computes lane by lane."""
    named = [bind.value for bind in nodes_of(nest.block.body, tirx.Bind)]
    return any(
        not (isinstance(call.op, tvm.ir.Op) and call.op.get_attr("TVectorizable"))
        for call in nodes_of(named, tvm.ir.Call)
    )


def _across_rows(schedule: Schedule, block: SBlockRV, nest: LoopNest, cpu: Cpu) -> list[str]:
    if nest.row_axis is None or nest.spatial != list(range(len(nest.spatial))):
        raise _DoesNotFit
    length, lanes = nest.extents[nest.row_axis], _lanes(nest, cpu)
    width = lanes if nest.varies(nest.row_axis) else _largest_divisor(length, 2 * lanes, lanes)
    if not (LEAST_LANES <= width < length or nest.varies(nest.row_axis)):
        raise _DoesNotFit
    for other in leaf_blocks(schedule):
        if not schedule.get_loops(other):
            schedule.add_unit_loop(other)  # or TVM's rfactor takes it for the sum
    _, lane = schedule.split(schedule.get_loops(block)[nest.row_axis], [None, width])
    sums = schedule.rfactor(lane, factor_axis=-1)
    row = _fused_rows(schedule, block, nest)
    if nest.varies(nest.row_axis):  # moving it would drop the condition of its last vector
        _share_out(schedule, nest, cpu, [_fused_rows(schedule, sums, nest)])
        lane = schedule.get_loops(sums)[-1]
    else:
        schedule.compute_at(sums, row, preserve_unit_loops=True)
        _, lane, *others = schedule.get_loops(sums)  # the partial results' axis is the first
        schedule.reorder(*others, lane)
    _share_out(schedule, nest, cpu, [row])
    schedule.vectorize(lane)
    schedule.decompose_reduction(sums, schedule.get_loops(sums)[1])
    return []


def _fused_rows(schedule: Schedule, block: SBlockRV, nest: LoopNest) -> LoopRV:
    loops = schedule.get_loops(block)
    outer = loops[: len(nest.spatial)]
    return schedule.fuse(*outer) if outer else schedule.add_unit_loop(loops[0])


def _tile(
    schedule: Schedule, block: SBlockRV, nest: LoopNest, cpu: Cpu, epilogue: bool = False
) -> list[str]:
    """Vectorise the last axis, and keep a small tile of any running sums in registers."""
    if not (spatial := nest.long(nest.spatial)):
        raise _DoesNotFit
    loops, lanes = schedule.get_loops(block), _lanes(nest, cpu)
    units = [loop for loop, extent in zip(loops, nest.extents, strict=True) if extent == 1]
    reduced = [loops[i] for i in nest.long(nest.reduced)]
    *outer, last = [loops[i] for i in spatial]
    reuses_operands = bool(outer and nest.factors)
    if reuses_operands:
        height, width = _register_tile(nest, spatial[-2], spatial[-1], cpu)
    else:
        width = _vector_width(nest.extents[spatial[-1]], 4 if reduced else 2, lanes)
    if nest.varies(spatial[-1]):
        width = 2 * lanes if reuses_operands else lanes
    columns, lane = schedule.split(last, [None, width])
    tile = [lane]
    if reuses_operands:
        rows, row = schedule.split(outer[-1], [None, height])
        # Columns before rows, so that a panel of weights stays in the cache while rows go by.
        outer, tile = (
            [*outer[:-2], columns, *outer[-2:-1], rows],
            [row, *_in_vectors(schedule, lane, lanes)],
        )
    else:
        outer = [*outer, columns]
    schedule.reorder(*units, *outer, *reduced, *tile)
    if not reduced:
        # A serial loop over the last axis spares a division for every vector.
        _share_out(schedule, nest, cpu, [*units, *(outer[:-1] or outer)])
        schedule.vectorize(tile[-1])
        return []
    tiles = schedule.fuse(*units, *outer)
    writer = _epilogue(schedule, block, nest) if epilogue else None
    writer = writer or schedule.cache_write(block, 0, "global")
    schedule.reverse_compute_at(writer, tiles, preserve_unit_loops=False)
    _share_out(schedule, nest, cpu, [tiles])
    _, *stores = schedule.get_loops(writer)
    if reuses_operands and stores:
        stores = [*stores[-2:-1], *_in_vectors(schedule, stores[-1], lanes)]
    for loops in filter(None, (tile, stores if reuses_operands else stores[-1:])):
        for loop in loops[:-1]:
            schedule.unroll(loop)  # a loop would need the sums in memory
        schedule.vectorize(loops[-1])
    schedule.decompose_reduction(block, reduced[0])
    return [schedule.get(writer).name_hint]


def _in_vectors(schedule: Schedule, loop: LoopRV, lanes: int) -> list[LoopRV]:
    """LLVM keeps only vectors that fit a register, or whose length is a power of two, in one."""
    if not isinstance(extent := schedule.get(loop).extent, tirx.IntImm):
        raise _DoesNotFit  # TVM could not tell that it is as long as the tile
    is_whole = extent.value % lanes == 0
    return list(schedule.split(loop, [None, lanes])) if is_whole else [loop]


def _parallel_only(schedule: Schedule, block: SBlockRV, nest: LoopNest, cpu: Cpu) -> list[str]:
    for position in nest.long(nest.spatial)[:1]:
        _share_out(schedule, nest, cpu, [schedule.get_loops(block)[position]])
    return []


def _share_out(schedule: Schedule, nest: LoopNest, cpu: Cpu, loops: Sequence[LoopRV]) -> None:
    """Fuse the outer loops, and run them in parallel if there is work enough."""
    fused = schedule.fuse(*loops)
    jobs = schedule.get(fused).extent
    if is_ranged(jobs) or (cpu.is_worth_threads(nest.iterations, VECTOR_CYCLES) and int(jobs) > 1):
        schedule.parallel(fused)


def _lanes(nest: LoopNest, cpu: Cpu) -> int:
    return cpu.lanes(max(nest.element_bits, 32))  # narrower types are mostly computed in 32 bits


def _vector_width(extent: int, vectors: int, lanes: int) -> int:
    width = _largest_divisor(extent, vectors * lanes, lanes)
    if width >= min(lanes // 2, extent):
        return width
    # Below half a vector, one wide and ragged vector does better than an exact divisor.
    return extent if extent <= 8 * lanes else lanes


def _register_tile(nest: LoopNest, row: int, column: int, cpu: Cpu) -> tuple[int, int]:
    """The height and width that the register model rates best."""
    model = RegisterTile({i: nest.loop(i) for i in (row, column)}, column, cpu)
    extent, lanes = nest.extents[column], _lanes(nest, cpu)
    heights = [size for size in range(1, _TALLEST + 1) if nest.extents[row] % size == 0]
    heights = [_VARYING_HEIGHT] if nest.varies(row) else heights
    sizes = (*range(lanes // 2, lanes), *range(lanes, 5 * lanes, lanes))
    widths = [n for n in sizes if extent % n == 0] or [_vector_width(extent, 1, lanes)]
    shapes = model.shapes({row: heights, column: widths})
    best = max(shapes, key=lambda shape: model.efficiency(shape, nest.terms, whole=True))
    return best[row], best[column]


def _epilogue(schedule: Schedule, block: SBlockRV, nest: LoopNest) -> SBlockRV:
    """The one element-wise block that consumes a reduction, such as bias and activation."""
    consumers = schedule.get_consumers(block)
    after = LoopNest(schedule.get(consumers[0])) if len(consumers) == 1 else None
    if after is None or after.reduced or after.iterations != nest.outputs:
        raise _DoesNotFit
    return consumers[0]


def _largest_divisor(extent: int, limit: int, preferred_multiple: int) -> int:
    divisors = [size for size in range(1, min(extent, limit) + 1) if extent % size == 0]
    return max(divisors, key=lambda size: (size % preferred_multiple == 0, size))
