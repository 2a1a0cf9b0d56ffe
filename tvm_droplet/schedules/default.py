"""A parallel, vectorised schedule for any kernel, chosen by rule and without measuring."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target

from ..runtime.threads import vector_bits
from .inlining import inline_cheap_blocks
from .loop_nest import (
    contraction_operands,
    is_plain_nest,
    is_reduction,
    iterations,
    leaf_blocks,
    reduces_contiguously,
)
from .winograd import scheduled_transform

# Waking the other threads costs about as much as this many iterations.
_LEAST_PARALLEL_WORK = 8192
# Vector registers for running sums. Every supported CPU has 16 registers or more.
_ACCUMULATORS = 14
_GPU_THREADS = 128


def default_schedule(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Return ``func`` scheduled for ``target``.

    Every step is a schedule primitive that checks its own preconditions. A block that one plan
    does not fit gets the next, simpler one.
    """
    schedule = Schedule(tvm.IRModule({"main": func}), error_render_level="none")
    if "gpu" in target.keys:
        inline_cheap_blocks(schedule)
        for block in leaf_blocks(schedule):
            _one_thread_for_each_output(schedule, block)
    else:
        bits = vector_bits(target)
        schedule = scheduled_transform(schedule, bits) or _block_by_block(schedule, bits)
    return schedule.mod["main"].with_attr("tirx.is_scheduled", True)


def _block_by_block(schedule: Schedule, bits: int) -> Schedule:
    inline_cheap_blocks(schedule)
    # A plan returns the names of the other blocks that it has scheduled along with its own.
    plans: list[Callable[[_Nest], list[str]]] = [
        _across_rows,
        partial(_tile, with_epilogue=True),
        partial(_tile, with_epilogue=False),
        _parallel_only,
    ]
    done: set[str] = set()
    for name in [schedule.get(block).name_hint for block in leaf_blocks(schedule)]:
        if name in done:
            continue
        for plan in plans:
            attempt = schedule.copy()
            with contextlib.suppress(ScheduleError, _DoesNotFit):
                done.update(plan(_Nest(attempt, attempt.get_sblock(name), bits)))
                schedule = attempt
                break
    return schedule


class _DoesNotFit(Exception):
    """The plan is not meant for this block."""


class _Nest:
    """A block and the loops around it, one for each of its axes."""

    def __init__(self, schedule: Schedule, block: SBlockRV, bits: int) -> None:
        self.schedule, self.block = schedule, block
        self.statement: SBlock = schedule.get(block)
        if not is_plain_nest(schedule, block) or not self.statement.writes:
            raise _DoesNotFit
        loops, axes = schedule.get_loops(block), self.statement.iter_vars
        self.work = math.prod(map(self.extent, loops))
        pairs = [pair for pair in zip(loops, axes, strict=True) if self.extent(pair[0]) > 1]
        self.spatial = [loop for loop, axis in pairs if axis.iter_type == axis.DataPar]
        self.reduced = [loop for loop, axis in pairs if axis.iter_type == axis.CommReduce]
        self.units = [loop for loop in loops if self.extent(loop) == 1]
        self.lanes = bits // max(tvm.DataType(self.statement.writes[0].source.dtype).bits, 32)
        if self.work == 0:
            raise _DoesNotFit

    def extent(self, loop: LoopRV) -> int:
        return int(self.schedule.get(loop).extent)

    def share_out(self, loops: Sequence[LoopRV]) -> LoopRV:
        """Fuse the outer loops, and run them in parallel if there is work enough."""
        fused = self.schedule.fuse(*loops)
        if self.work >= _LEAST_PARALLEL_WORK and self.extent(fused) > 1:
            self.schedule.parallel(fused)
        return fused


def _across_rows(nest: _Nest) -> list[str]:
    """A reduction along contiguous memory keeps one partial result in each vector lane."""
    if not nest.reduced or not reduces_contiguously(nest.statement):
        raise _DoesNotFit
    schedule = nest.schedule
    width = _largest_divisor(nest.extent(nest.reduced[-1]), 2 * nest.lanes, nest.lanes)
    if width < 4 or width == nest.extent(nest.reduced[-1]):
        raise _DoesNotFit
    schedule.reorder(*nest.units, *nest.spatial, *nest.reduced)
    rows = [*nest.units, *nest.spatial] or [schedule.add_unit_loop(nest.reduced[0])]
    schedule.fuse(*rows)
    _, lane = schedule.split(nest.reduced[-1], [None, width])
    partial_results = schedule.rfactor(lane, factor_axis=-1)
    row, *inner = schedule.get_loops(partial_results)
    schedule.reverse_compute_at(nest.block, row, preserve_unit_loops=True)
    nest.share_out([row])
    schedule.vectorize(inner[-1])
    schedule.decompose_reduction(partial_results, inner[0])
    return []


def _tile(nest: _Nest, *, with_epilogue: bool) -> list[str]:
    """Vectorise the last axis, and keep a small tile of any running sums in registers."""
    if not nest.spatial:
        raise _DoesNotFit
    schedule = nest.schedule
    *outer, last = nest.spatial
    reuses_operands = bool(outer and contraction_operands(nest.statement))
    if reuses_operands:
        height, width = _register_tile(nest.extent(outer[-1]), nest.extent(last), nest.lanes)
    else:
        width = _vector_width(nest.extent(last), 4 if nest.reduced else 2, nest.lanes)
    columns, lane = schedule.split(last, [None, width])
    tile = [lane]
    if reuses_operands:
        rows, row = schedule.split(outer[-1], [None, height])
        # Columns before rows, so that a panel of weights stays in the cache while rows go by.
        outer, tile = [*outer[:-2], columns, *outer[-2:-1], rows], [row, lane]
        if width % nest.lanes == 0:
            # LLVM keeps only vectors whose length is a power of two in registers.
            vector, lane = schedule.split(lane, [None, nest.lanes])
            tile = [row, vector, lane]
    else:
        outer = [*outer, columns]
    schedule.reorder(*nest.units, *outer, *nest.reduced, *tile)
    if not nest.reduced:
        # A serial loop over the last axis spares a division for every vector.
        nest.share_out([*nest.units, *(outer[:-1] or outer)])
        schedule.vectorize(lane)
        return []
    tiles = schedule.fuse(*nest.units, *outer)
    writer = _epilogue(nest) if with_epilogue else schedule.cache_write(nest.block, 0, "global")
    schedule.reverse_compute_at(writer, tiles, preserve_unit_loops=False)
    nest.share_out([tiles])
    writer_loops = schedule.get_loops(writer)
    if len(writer_loops) > 1:
        schedule.vectorize(writer_loops[-1])
    if reuses_operands and len(writer_loops) > 2:
        schedule.unroll(writer_loops[-2])  # a loop would need the sums in memory
    schedule.vectorize(lane)
    for row in tile[:-1]:
        schedule.unroll(row)
    schedule.decompose_reduction(nest.block, nest.reduced[0])
    return [schedule.get(writer).name_hint]


def _vector_width(extent: int, vectors: int, lanes: int) -> int:
    width = _largest_divisor(extent, vectors * lanes, lanes)
    if width >= min(lanes // 2, extent):
        return width
    # Below half a vector, one wide and ragged vector does better than an exact divisor.
    return extent if extent <= 8 * lanes else lanes


def _register_tile(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    """The height and width of the tile that does the most multiplications for each load."""
    tiles = []
    for width in {_vector_width(columns, vectors, lanes) for vectors in range(1, 5)}:
        vectors = math.ceil(width / lanes)
        height = _largest_divisor(rows, max(_ACCUMULATORS // vectors, 1))
        tiles.append((height * width / (height + vectors), height, width))
    return max(tiles)[1:]


def _epilogue(nest: _Nest) -> SBlockRV:
    """The one element-wise block that consumes a reduction, such as bias and activation."""
    consumers = nest.schedule.get_consumers(nest.block)
    if len(consumers) != 1:
        raise _DoesNotFit
    statement = nest.schedule.get(consumers[0])
    if is_reduction(statement) or iterations(statement) != nest.work // math.prod(
        map(nest.extent, nest.reduced)
    ):
        raise _DoesNotFit
    return consumers[0]


def _one_thread_for_each_output(schedule: Schedule, block: SBlockRV) -> None:
    """TVM's ``DefaultGPUSchedule`` does the same, but fails on a kernel of several blocks."""
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    if any(schedule.get(loop).thread_binding is not None for loop in loops):
        return
    pairs = list(zip(loops, axes, strict=True)) if len(loops) == len(axes) else []
    spatial = [loop for loop, axis in pairs if axis.iter_type == axis.DataPar]
    if spatial:
        schedule.reorder(
            *spatial, *(loop for loop, axis in pairs if axis.iter_type != axis.DataPar)
        )
    outputs = schedule.fuse(*spatial) if spatial else schedule.add_unit_loop([*loops, block][0])
    blocks, threads = schedule.split(outputs, [None, _GPU_THREADS if spatial else 1])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")


def _parallel_only(nest: _Nest) -> list[str]:
    if not nest.spatial:
        raise _DoesNotFit
    nest.share_out(nest.spatial[:1])
    return []


def _largest_divisor(extent: int, limit: int, preferred_multiple: int = 1) -> int:
    divisors = [size for size in range(1, min(extent, limit) + 1) if extent % size == 0]
    return max(divisors, key=lambda size: (size % preferred_multiple == 0, size))
