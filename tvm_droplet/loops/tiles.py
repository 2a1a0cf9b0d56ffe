"""The innermost loop of every product: a tile of sums in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from ..cpu.cpu import LINE_BYTES
from ..cpu.microkernels import FLOAT32, Microkernel
from ..cpu.tiles import Tile, heights
from ..shapes.sizes import Extent, ceil_div, is_at_most, varies
from .code import Code, Kind, Tensor, index
from .plans.plan import inner_steps

LINE_FLOATS = LINE_BYTES // 4
#: How far ahead a single stream of weights is fetched, to cover the latency of memory.
STREAM_AHEAD_BYTES = 8192
_SET_FLOATS = 256  # rows that are a multiple of this apart compete for a few sets of a cache
_RUN = 256  # terms that are summed apart, where one long sum would lose digits
_SHORT = 12  # a loop of up to so many steps is written out

#: From the number of a tile's row or vector, and the steps of the sum, to its inputs or weights.
Load = Callable[[int, list[tirx.Expr]], tirx.Expr]


class Rows(NamedTuple):
    """Those of a block, whose count may be known only in the call."""

    height: int | tirx.Expr
    least: int
    usual: int
    most: int

    @staticmethod
    def of(count: int) -> "Rows":
        return Rows(count, count, count, count)


class Ahead(NamedTuple):
    """The weights that come next. Each of some tiles fetches its share while it multiplies."""

    tensor: Tensor
    start: tirx.Expr
    step: int | tirx.Expr  # the elements for each step of the sum's outer loops
    usual_step: int
    is_read_once: bool


def fetching(
    code: Code, tensor: Tensor, size: int, rows: Rows, tallest: int, steps: int, is_read_once: bool
) -> Callable[[tirx.Expr, tirx.Expr], Ahead]:
    """From where the next `size` weights start, and a tile's number, that tile's share.

    Each tile has at most `tallest` rows, and fetches a little in each of so many `steps`.
    """

    def each(count: int | tirx.Expr) -> int | tirx.Expr:
        return ceil_div(size, ceil_div(count, tallest) * steps)

    step = each(rows.usual)
    if varies([rows.height]):
        step = code.held(each(tirx.max(rows.height, index(1))))
    usual = each(rows.usual)
    return lambda start, tile: Ahead(tensor, start + tile * steps * step, step, usual, is_read_once)


def row_blocks(
    code: Code, count: Extent, most: int
) -> tuple[Extent, Callable[[tirx.Expr], tuple[tirx.Expr, Rows]]]:
    """Cut rows into even blocks of at most so many: how many, and each one's first row and rows."""
    blocks = ceil_div(count, most)

    def block_at(block: tirx.Expr) -> tuple[tirx.Expr, Rows]:
        if varies([count]):
            first, end = (code.held(x * index(count) // index(blocks)) for x in (block, block + 1))
            return first, Rows(code.held(end - first), 1, most, most)
        height = int(ceil_div(count, blocks))
        # The last block may overlap the one before, and stores the same values again.
        return tirx.min(block * height, index(count - height)), Rows.of(height)

    return blocks, block_at


def row_tiles(code: Code, block: Rows, tallest: int) -> Iterator[tuple[tirx.Expr, tirx.Expr, int]]:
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


def panels(code: Code, panel: tirx.Expr, columns: int, tile: Tile) -> Iterator[int]:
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
    microkernel: Microkernel,
    tile: Tile,
    extents: Sequence[Extent],
    unroll: int,
    left: Load,
    right: Load,
    ahead: Ahead | None = None,
    start: Callable[[int], tirx.Expr] | None = None,
) -> Tensor:
    """The sums of `left`, an input for each row, times `right`, a vector of weights for each strip.

    Both are given the steps of loops with these `extents`, which count the microkernel's groups.
    The result has the axes (row, column), and stays in registers. A row's sums `start` from 0
    by default.
    """
    dtype = microkernel.accumulator
    sums = code.scratch((tile.rows, tile.vectors * code.lanes), dtype)
    lanes = [code.vector(vector * code.lanes) for vector in range(tile.vectors)]
    for row in range(tile.rows):
        for at in lanes:
            code.store(sums, (row, at), code.spread(start(row) if start else tirx.const(0, dtype)))
    outer, inner = unrolled(extents, unroll)
    with code.loops(outer) as starts:
        if ahead:
            _fetch(code, ahead, starts, outer)
        with code.loops(inner, Kind.UNROLLED) as offsets:
            steps = [a * size + b for a, size, b in zip(starts, inner, offsets, strict=True)]
            loaded = (right(vector, steps) for vector in range(tile.vectors))
            vectors = [code.let(microkernel.widen(vector, code.lanes)) for vector in loaded]
            for row in range(tile.rows):
                value = code.let(microkernel.broadcast(left(row, steps), code.lanes))
                for at, vector in zip(lanes, vectors, strict=True):
                    total = microkernel.accumulate(sums[row, at], value, vector, code.features)
                    code.store(sums, (row, at), total)
    return sums


def multiply_in_runs(
    code: Code,
    tile: Tile,
    terms: Extent,
    unroll: int,
    left: Load,
    right: Load,
) -> Tensor:
    """As `multiply`, for terms that may all be alike, whose rounding errors then do not cancel."""
    if isinstance(terms, Extent) and is_at_most(terms, 2 * _RUN):
        return multiply(code, FLOAT32, tile, [terms], unroll, left, right)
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
            FLOAT32,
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
    inner = inner_steps(list(map(int, extents)), _SHORT if extents[-1] < 4 else unroll)
    return [extent // size for extent, size in zip(extents, inner, strict=True)], inner


def _fetch(code: Code, ahead: Ahead, steps: Sequence[tirx.Expr], extents: Sequence[Extent]) -> None:
    number = index(0)
    for step, extent in zip(steps, extents, strict=True):
        number = number * extent + step
    for line in range(0, ahead.usual_step, LINE_BYTES // ahead.tensor.dtype.itemsize):
        offset = ahead.start + number * ahead.step + line
        code.prefetch(ahead.tensor, offset, is_read_once=ahead.is_read_once)


def spaced(length: int) -> int:
    """A length for rows of floats that keeps them from competing for the same lines of a cache."""
    return length if length % _SET_FLOATS else length + LINE_FLOATS
