"""The schedule of Winograd's two transforms: a tile at a time, in vectors of channels."""

import contextlib
import math
from typing import NamedTuple

from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from .blocks import leaf_blocks
from .winograd_kernels import FROM_TILES, TO_TILES


class _Loops(NamedTuple):
    tiles: list[LoopRV]
    rows: LoopRV  # of one tile
    columns: LoopRV
    channels: LoopRV


def scheduled_transform(schedule: Schedule, vector_bits: int) -> Schedule | None:
    """A scheduled copy, if the kernel is such a transform and its epilogue allows it."""
    schedule = schedule.copy()
    blocks = leaf_blocks(schedule)
    for block in blocks:
        annotations = schedule.get(block).annotations
        for key, split in ((TO_TILES, _split_tiles), (FROM_TILES, _split_image)):
            with contextlib.suppress(ScheduleError):
                if key in annotations:
                    (half,) = schedule.get_producers(block)
                    _inline_all_but(schedule, half, blocks[:-1])
                    loops = split(schedule, blocks[-1], int(annotations[key]))
                    _tile_by_tile(schedule, half, loops, vector_bits // 32)
                    return schedule
    return None


def _inline_all_but(schedule: Schedule, kept: SBlockRV, blocks: list[SBlockRV]) -> None:
    for block in blocks:
        if not schedule.get(block).same_as(schedule.get(kept)):
            schedule.compute_inline(block)


def _split_tiles(schedule: Schedule, block: SBlockRV, side: int) -> _Loops:
    entries, tiles, channels = schedule.get_loops(block)
    rows, columns = schedule.split(entries, [None, side])
    return _Loops([tiles], rows, columns, channels)


def _split_image(schedule: Schedule, block: SBlockRV, side: int) -> _Loops:
    *batch, height, width, channels = schedule.get_loops(block)
    down, rows = schedule.split(height, [None, side])
    across, columns = schedule.split(width, [None, side])
    return _Loops([*batch, down, across], rows, columns, channels)


def _tile_by_tile(schedule: Schedule, half: SBlockRV, loops: _Loops, most_lanes: int) -> None:
    lanes = math.gcd(int(schedule.get(loops.channels).extent), most_lanes)
    groups, lane = schedule.split(loops.channels, [None, lanes])
    schedule.reorder(*loops.tiles, groups, loops.rows, loops.columns, lane)
    schedule.compute_at(half, groups, preserve_unit_loops=True)
    schedule.parallel(schedule.fuse(*loops.tiles))
    schedule.unroll(loops.columns)
    schedule.vectorize(lane)
    *_, half_rows, half_lane = schedule.get_loops(half)
    schedule.unroll(half_rows)
    schedule.vectorize(half_lane)
