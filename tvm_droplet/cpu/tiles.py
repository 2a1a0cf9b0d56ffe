"""The tiles of sums that a product keeps in registers, and what they cost."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .cpu import LATENCY_CYCLES, LOADS_PER_CYCLE, OPERATIONS_PER_CYCLE

_TALLEST, _WIDEST = 8, 8  # each row and each vector of a tile needs a pointer
_LOAD_CYCLES = 0.15  # what a load adds, even where the sums set the pace
_NEARLY_BEST = 1.3  # times the cycles of the best tile, up to which one is worth a trial


class Tile(NamedTuple):
    rows: int
    vectors: int


def fitting_tiles(
    registers: int, rows: int, vectors: int, cost: Callable[[Tile, int, int], float]
) -> list[Tile]:
    """For a product of so many rows and vectors: those that are nearly the fastest, best first."""
    fitting = [
        Tile(height, width)
        for width in range(1, min(_WIDEST, vectors) + 1)
        for height in range(1, min(rows, _TALLEST) + 1)
        if _registers(height, width) <= registers
    ]
    costs = {tile: cost(tile, rows, vectors) for tile in fitting}
    # Rows are shared evenly, so several heights may come to the same tiles.
    distinct = {Tile(heights(rows, tile.rows)[0][1], tile.vectors) for tile in fitting}
    ranked = sorted(distinct.intersection(fitting), key=lambda tile: (costs[tile], tile))
    return [tile for tile in ranked if costs[tile] <= _NEARLY_BEST * min(costs.values())]


def cycles(tile: Tile, rows: int, vectors: int) -> float:
    """For one step of the sums of a whole product."""

    def each(height: int, width: int) -> float:
        loads = height + width
        busiest = max(height * width / OPERATIONS_PER_CYCLE, loads / LOADS_PER_CYCLE)
        return max(busiest, LATENCY_CYCLES) + _LOAD_CYCLES * loads

    whole, rest = divmod(vectors, tile.vectors)
    return sum(
        count * (whole * each(height, tile.vectors) + (each(height, rest) if rest else 0))
        for count, height in heights(rows, tile.rows)
    )


def heights(rows: int, tallest: int) -> list[tuple[int, int]]:
    """How many tiles of which height. They differ by one row at most, so that none is slow."""
    count = math.ceil(rows / tallest)
    height, taller = divmod(rows, count)
    return [pair for pair in ((taller, height + 1), (count - taller, height)) if pair[0]]


def _registers(height: int, width: int) -> int:
    """The sums, one for each vector of weights, and one for the broadcast input.

    A single row uses each vector of weights once, and so holds one at a time.
    """
    return height * width + (width if height > 1 else 1) + 1
