"""The schedule of Winograd's two transforms: a tile at a time, in vectors of channels."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..compiler.winograd_kernels import FROM_TILES, TO_TILES
from .loop_nest import leaf_blocks


class _Loops(NamedTuple):
    tiles: list[LoopRV]
    rows: LoopRV  # of one tile
    columns: LoopRV
    channels: LoopRV


def scheduled_transform(schedule: Schedule, vector_bits: int) -> Schedule | None:
    """A scheduled copy, if the kernel is such a transform and its epilogue allows it."""
    splits = {TO_TILES: _split_tiles, FROM_TILES: _split_image}
    for block in leaf_blocks(schedule):
        statement = schedule.get(block)
        for key in splits.keys() & set(statement.annotations):
            split = partial(splits[key], side=int(statement.annotations[key]))
            return _scheduled(schedule.copy(), statement.name_hint, split, vector_bits // 32)
    return None


def _scheduled(
    schedule: Schedule, name: str, split: Callable[[Schedule, SBlockRV], _Loops], lanes: int
) -> Schedule | None:
    *earlier, last = leaf_blocks(schedule)
    (half,) = schedule.get_producers(schedule.get_sblock(name))
    try:
        _inline_all_but(schedule, half, earlier)
        _tile_by_tile(schedule, half, split(schedule, last), lanes)
    except ScheduleError:
        return None
    return schedule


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
