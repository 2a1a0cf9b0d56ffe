"""The innermost loop of every product: a tile of sums in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from ...cpu.cpu import Cpu
from ...cpu.dots import Dot
from ...loops.code import Code, Expr, Kind, index
from ...loops.plans.plan import inner_steps
from ...shapes.sizes import Extent, ceil_div, is_at_most, varies

LINE = 64  # bytes in a line of the cache
_TALLEST, _WIDEST = 8, 8  # each row and each vector of a tile needs a pointer
_RUN = 256  # terms that are summed apart, where one long sum would lose digits
_SHORT = 12  # a loop of up to so many steps is written out


class Tile(NamedTuple):
    rows: int
    vectors: int


class Rows(NamedTuple):
    """Those of a block, whose count may be known only in the call."""

    height: int | Expr
    least: int
    usual: int
    most: int

    @staticmethod
    def of(count: int) -> "Rows":
        return Rows(count, count, count, count)


class Ahead(NamedTuple):
    """The weights that come next. Each of some tiles fetches its share while it multiplies."""

    tensor: Any
    start: Expr
    step: int | Expr  # the elements for each step of the sum's outer loops
    usual_step: int


def fetching(
    code: Code, tensor: Any, size: int, rows: Rows, settings: Any, extents: Sequence[int]
) -> Callable[[Expr, Expr], Ahead | None]:
    """From where the next `size` weights start, and a tile's number, that tile's share."""
    if not settings["prefetch"]:
        return lambda *_: None
    steps = math.prod(unrolled(extents, settings["unroll"])[0])

    def each(count: Any) -> Any:
        return ceil_div(size, ceil_div(count, settings["tile"][0]) * steps)

    step = each(rows.usual)
    if varies([rows.height]):
        step = code.held(each(tirx.max(rows.height, index(1))))
    return lambda start, tile: Ahead(tensor, start + tile * steps * step, step, each(rows.usual))


def tiles_for(cpu: Cpu, rows: int, columns: int) -> list[Tile]:
    """Those that fit the registers and are nearly the fastest, the best first."""
    widths = range(1, min(_WIDEST, math.ceil(columns / cpu.lanes())) + 1)
    # Beside the sums: one row of vectors or one column of values, and one of the other.
    fitting = [
        Tile(height, width)
        for width in widths
        for height in range(1, min(rows, _TALLEST) + 1)
        if height * width + (width + 1 if height > 1 else 2) <= cpu.registers
    ]
    costs = {tile: cycles(tile, rows, math.ceil(columns / cpu.lanes())) for tile in fitting}
    distinct = {(heights(rows, tile.rows)[0][1], tile.vectors) for tile in fitting}
    ranked = sorted(distinct.intersection(fitting), key=lambda tile: (costs[Tile(*tile)], tile))
    return [Tile(*tile) for tile in ranked if costs[Tile(*tile)] <= 1.3 * min(costs.values())]


def cycles(tile: Tile, rows: int, vectors: int) -> float:
    """For one step of a whole product, on two units with a latency of four."""

    def each(height: int, width: int) -> float:
        return max(height * width / 2, (height + width) / 2, 4) + 0.15 * (height + width)

    whole, rest = divmod(vectors, tile.vectors)
    return sum(
        count * (whole * each(height, tile.vectors) + bool(rest) * each(height, rest))
        for count, height in heights(rows, tile.rows)
    )


def heights(rows: int, tallest: int) -> list[tuple[int, int]]:
    """How many tiles of which height. They differ by one row at most, so that none is slow."""
    count = math.ceil(rows / tallest)
    height, taller = divmod(rows, count)
    return [pair for pair in ((taller, height + 1), (count - taller, height)) if pair[0]]


def row_tiles(code: Code, block: Rows, tallest: int) -> Iterator[tuple[Expr, Expr, int]]:
    """Each tile's number, first row and height. Where the rows vary, every height has its code."""
    if varies([rows := block.height]):
        counts = range(max(block.least, 1), block.most + 1)
        possible = {height for count in counts for _, height in heights(count, tallest)}
        count = code.held(ceil_div(rows, tallest))
        low = code.held(rows // tirx.max(count, index(1)))
        taller = code.held(rows - low * count)
        with code.loop(count) as tile:
            start = code.held(tile * low + tirx.min(tile, taller))
            own = code.held(low + (tile < taller).astype("int64"))
            for height in sorted(possible, reverse=True):
                with code.when(tirx.EQ(own, index(height))):
                    yield tile, start, height
        return
    number = first = 0
    for count, height in heights(rows, tallest):
        with code.loop(count) as step:
            yield number + step, first + step * height, height
        number, first = number + count, first + count * height


def panels(code: Code, panel: Expr, columns: int, tile: Tile) -> Iterator[int]:
    """The width of one of the panels into which tiles cut the columns."""
    whole, rest = divmod(columns, tile.vectors * code.lanes)
    if whole:
        with code.when(panel < whole if rest else True):
            yield tile.vectors * code.lanes
    if rest:
        with code.when(tirx.EQ(panel, index(whole)) if whole else True):
            yield rest


def multiply(
    code: Code,
    tile: Tile,
    extents: Sequence[Extent],
    unroll: int,
    left: Callable[[int, list[Expr]], Expr],
    right: Callable[[int, list[Expr]], Expr],
    ahead: Ahead | None = None,
    dot: Dot | None = None,
) -> Any:
    """The sums of `left`, a value for each row, times `right`, a vector for each column.

    Both are given the steps of loops with these `extents`. With a `dot`, each value is a group
    of small integers.
    """
    dtype = "int32" if dot else "float32"
    sums = code.scratch((tile.rows, tile.vectors * code.lanes), dtype)
    lanes = [code.vector(vector * code.lanes) for vector in range(tile.vectors)]
    for row in range(tile.rows):
        for at in lanes:
            code.store(sums, (row, at), code.spread(tirx.const(0, dtype)))
    outer, inner = unrolled(extents, unroll)
    with code.loops(outer) as starts:
        if ahead:
            _fetch(code, ahead, starts, outer)
        with code.loops(inner, Kind.UNROLLED) as offsets:
            steps = [a * size + b for a, size, b in zip(starts, inner, offsets, strict=True)]
            vectors = [code.let(right(vector, steps)) for vector in range(tile.vectors)]
            for row in range(tile.rows):
                value = left(row, steps)
                value = code.let(code.spread(tirx.reinterpret(dtype, value) if dot else value))
                for at, vector in zip(lanes, vectors, strict=True):
                    code.store(sums, (row, at), _added(code, sums[row, at], value, vector, dot))
    return sums


def multiply_in_runs(
    code: Code,
    tile: Tile,
    terms: Extent,
    unroll: int,
    left: Callable[[int, list[Expr]], Expr],
    right: Callable[[int, list[Expr]], Expr],
) -> Any:
    """As `multiply`, for terms that may all be alike, whose rounding errors then do not cancel."""
    if is_at_most(terms, 2 * _RUN):
        return multiply(code, tile, [terms], unroll, left, right)
    sizes = () if varies([terms]) else range(_RUN, _RUN // 2, -1)
    run = next((size for size in sizes if terms % size == 0), _RUN)
    totals = code.scratch((tile.rows, tile.vectors * code.lanes))
    places = [
        (i, code.vector(j * code.lanes)) for i in range(tile.rows) for j in range(tile.vectors)
    ]
    for at in places:
        code.store(totals, at, code.spread(tirx.const(0, "float32")))
    with code.loop(ceil_div(terms, run)) as number:
        first = number * run
        is_whole = not varies([terms]) and terms % run == 0
        length = run if is_whole else code.held(tirx.min(index(terms) - first, index(run)))
        sums = multiply(
            code,
            tile,
            [length],
            unroll,
            lambda row, steps: left(row, [first + steps[0]]),
            lambda vector, steps: right(vector, [first + steps[0]]),
        )
        for at in places:
            code.store(totals, at, totals[at] + sums[at])
    return totals


def unrolled(extents: Sequence[Extent], unroll: int) -> tuple[list[Extent], list[int]]:
    """The loops of a sum that stay, and the steps of each that are written out."""
    if varies(extents):
        return list(extents), [1] * len(extents)
    inner = inner_steps(extents, _SHORT if extents[-1] < 4 else unroll)
    return [extent // size for extent, size in zip(extents, inner, strict=True)], inner


def _added(code: Code, sums: Expr, left: Expr, right: Expr, dot: Dot | None) -> Expr:
    if dot is None:
        return left * right + sums
    groups = tirx.reinterpret(f"{dot.left}x{code.lanes * dot.group}", left)
    return dot.added(sums, groups, right, code.features)


def _fetch(code: Code, ahead: Ahead, steps: Sequence[Expr], extents: Sequence[int]) -> None:
    number = index(0)
    for step, extent in zip(steps, extents, strict=True):
        number = number * extent + step
    for line in range(0, ahead.usual_step, LINE // ahead.tensor.dtype.itemsize):
        code.prefetch(ahead.tensor, ahead.start + number * ahead.step + line)


def spaced(length: int) -> int:
    """A length for rows of floats that keeps them from competing for the same lines of a cache."""
    return length + LINE // 4 * (length % 256 == 0)
