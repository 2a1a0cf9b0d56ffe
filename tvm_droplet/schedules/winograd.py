"""The schedule of Winograd's two transforms: a tile at a time, in vectors of channels."""

import math

from tvm.s_tir import Schedule, ScheduleError

from .loop_nest import leaf_blocks
from .registers import VectorUnit

#: The annotations that mark a transform's second stage. Their value is the side of its tiles.
TO_TILES, FROM_TILES = "winograd_to_tiles", "winograd_from_tiles"


def scheduled_transform(schedule: Schedule, unit: VectorUnit) -> Schedule | None:
    """A scheduled copy, if the kernel is such a transform and its epilogue allows it."""
    for statement in map(schedule.get, leaf_blocks(schedule)):
        for key in {TO_TILES, FROM_TILES} & set(statement.annotations):
            side = int(statement.annotations[key])
            try:
                return _tile_by_tile(schedule.copy(), statement.name_hint, key, side, unit.lanes())
            except ScheduleError:
                return None
    return None


def _tile_by_tile(schedule: Schedule, name: str, key: str, side: int, most_lanes: int) -> Schedule:
    *earlier, last = leaf_blocks(schedule)
    (half,) = schedule.get_producers(schedule.get_sblock(name))
    for block in earlier:
        if not schedule.get(block).same_as(schedule.get(half)):
            schedule.compute_inline(block)
    if key == TO_TILES:
        entries, *tiles, channels = schedule.get_loops(last)
        rows, columns = schedule.split(entries, [None, side])
    else:
        *batch, height, width, channels = schedule.get_loops(last)
        down, rows = schedule.split(height, [None, side])
        across, columns = schedule.split(width, [None, side])
        tiles = [*batch, down, across]
    lanes = math.gcd(int(schedule.get(channels).extent), most_lanes)
    groups, lane = schedule.split(channels, [None, lanes])
    schedule.reorder(*tiles, groups, rows, columns, lane)
    schedule.compute_at(half, groups, preserve_unit_loops=True)
    schedule.parallel(schedule.fuse(*tiles))
    schedule.unroll(columns)
    schedule.vectorize(lane)
    *_, half_rows, half_lane = schedule.get_loops(half)
    schedule.unroll(half_rows)
    schedule.vectorize(half_lane)
    return schedule
