"""What a plan says about one block."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...cpu.cpu import Cpu
from ..loop_nest import LoopNest

WHOLE = 1 << 30  # a size or a count that any extent cuts down to its own
INLINE, BESIDE, ROOT = -1, 0, -WHOLE  # places
IN_JOBS, IN_PASSES, IN_TILES = 1, 2, 3  # further places; the last is the outermost loop over tiles


class Tiling(NamedTuple):
    """A block's loops, from the outside: jobs, passes, tiles, the reduction, and one tile.

    The tuples but `order` have an entry for each of the block's axes.
    """

    #: `INLINE`, `BESIDE` its consumer, or under this many of its consumer's loops.
    place: int
    #: The axis along the lanes, or -1. If it is a reduction, each lane keeps a partial result.
    vector: int
    #: What stays in registers. Where it does not divide an axis, the last tile is smaller.
    tile: tuple[int, ...]
    #: The parts that each axis is cut into. At the root they are shared among the cores, and
    #: each part of a reduction has results of its own.
    jobs: tuple[int, ...]
    #: The spatial axes, as the loops over jobs and over tiles nest.
    order: tuple[int, ...]
    #: The steps of the reduction that one pass takes over all tiles of a job.
    depth: int = WHOLE
    #: The steps of the reduction that are written out.
    unroll: int = 1
    #: Whether the tiles at the borders get code of their own, so that the others test nothing.
    peel: bool = False
    #: For each operand that is a parameter: `INLINE` to read it as it is, or the place of a copy.
    copies: tuple[int, ...] = ()
    #: Whether the stores of a tile's sums are written out, and not a loop over its rows.
    unroll_stores: bool = False


Plan = tuple[Tiling, ...]  # one for each stage


def plan_from(stored: Iterable[Sequence[Any]]) -> Plan:
    """From what JSON has made of one."""
    return tuple(Tiling._make(tuple(x) if isinstance(x, list) else x for x in s) for s in stored)


def places_in(reader: Tiling) -> list[int]:
    """Where a producer may go: beside its reader, in its jobs, or in a loop over its tiles."""
    return [BESIDE, IN_JOBS, *range(IN_TILES, IN_TILES + len(reader.order))]


def along_memory(nest: LoopNest, place: int, cpu: Cpu, jobs: int) -> Tiling:
    """For a block that does little but move data."""
    long, axes = tuple(nest.long(nest.spatial)), range(len(nest.extents))
    tile = tuple(cpu.lanes(nest.element_bits) if i in long[-1:] else 1 for i in axes)
    parts = tuple(jobs if i in long[:1] else 1 for i in axes)
    return Tiling(place, (-1, *long)[-1], tile, parts, long)


def inner_steps(extents: Sequence[int], limit: int) -> list[int]:
    """The innermost part of nested loops that has at most `limit` steps, for each loop."""
    sizes: list[int] = []
    for extent in reversed(extents):
        size = next(n for n in range(min(extent, max(limit, 1)), 0, -1) if extent % n == 0)
        sizes.append(size)
        limit = limit // size if size == extent else 1
    return sizes[::-1]


def cut(extent: int, tile: int, jobs: int) -> tuple[int, int, int]:
    """The jobs, the tiles of each and their size, such that no job is empty."""
    tile = min(tile, extent)
    tiles = math.ceil(extent / tile)
    each = math.ceil(tiles / jobs)
    return math.ceil(tiles / each), each, tile
