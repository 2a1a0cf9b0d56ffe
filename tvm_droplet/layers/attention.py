"""Attention as one kernel.

It takes a block of queries at a time, and only that block's scores are ever stored.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

from tvm import relax, tirx

from ..cpu.arithmetics import INT16, Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..loops.code import Code, Kind, Tensor, index, shape_of
from ..loops.formulas import Formulas
from ..loops.rounding import LONGEST_RUN
from ..loops.softmax import exponentiate
from ..loops.tiles import LINE_FLOATS, Rows, multiply_in_runs, panels, row_tiles, spaced
from ..shapes.sizes import Extent, ceil_div, is_at_most, varies
from .attention_parts import AttentionParts
from .attention_pattern import ATTENTION, FEW_QUERIES, gathered_attention
from .direct_attention import KEY_PARTS, DirectAttention
from .knob import CountKnob, Knob, RankedKnob, Settings, nearest
from .layer import LEAST, MOST, Layer

_BLOCK = 24  # queries
_PACKING_QUERIES = 16  # that take as long as packing a head's keys and values


class Attention(Layer):
    """Each job packs one head's keys and values, and takes a part of the queries that read them.

    Few queries have the loops and the knobs of `DirectAttention` instead.
    """

    role = ATTENTION
    spans: ClassVar[str | None] = "nn.softmax"

    @classmethod
    def gather(cls, graph: Graph, call: relax.Call) -> relax.Expr | None:
        return gathered_attention(graph, call)

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._parts = parts = AttentionParts(formulas)
        self._queries, self._keys = parts.queries, parts.keys
        self._depth, self._width = parts.depth, parts.width
        self._direct = DirectAttention(parts, cpu)

    def make_knobs(self) -> list[Knob]:
        if self._queries <= FEW_QUERIES and not self.is_rounded:
            return self._direct.knobs()
        queries, heads = int(self._queries), int(math.prod(self._parts.heads))
        rows = queries * self._parts.group  # that read one head's keys
        sizes = sorted({ceil_div(queries, ceil_div(queries, n)) for n in (12, 24, 48, 96)})
        # A block's scores share the second cache with the keys and the values.
        fitting = self.cpu.caches.usable_second / 2 / (4 * self._keys)
        block = nearest(sizes, min(fitting, _BLOCK))
        parts = [n for n in (1, 2, 3, 4, 6, 8, 12, 16) if n == 1 or _BLOCK * n <= rows]

        def tile_knob(name: str, columns: int) -> Knob:
            tiles, vectors = (
                self.microkernel.tiles(self.cpu, queries, columns),
                ceil_div(columns, self.lanes),
            )
            best = min(tiles, key=lambda tile: self.microkernel.cycles(tile, block, vectors))
            return RankedKnob(name, tiles, best)

        def cost(count: int) -> float:
            return ceil_div(heads * count, self.cpu.cores) * (rows / count + _PACKING_QUERIES)

        return [
            tile_knob("tile of scores", int(self._keys)),
            tile_knob("tile of results", int(self._width)),
            CountKnob("queries", sizes, block),
            CountKnob("parts", parts, min(parts, key=cost)),
            Knob("unroll", [1, 2, 4], self.cpu.habits.unroll),
        ]

    @property
    def measure(self) -> Extent:
        return self._queries

    @property
    def arithmetics(self) -> Sequence[Arithmetic]:
        return (INT16,) if not self.is_rounded and is_at_most(self._keys, LONGEST_RUN) else ()

    def for_any_size(self, settings: Settings) -> Settings:
        if KEY_PARTS in settings:
            return {**settings, MOST: FEW_QUERIES}
        is_whole = settings["queries"] >= self._queries  # and so only as low as they were few
        return {**settings, "queries": max(settings["queries"], _BLOCK)} if is_whole else settings

    def write(self, code: Code, settings: Settings) -> None:
        if KEY_PARTS in settings:
            self._direct.write(code, settings)
            return
        # Keys that vary are padded to whole tiles, so that none needs code of its own.
        vectors = settings["tile of scores"][1] if varies([self._keys]) else 1
        columns = self._padded(self._keys, vectors)
        with code.jobs(math.prod(self._parts.heads), settings["parts"]) as (number, part):
            shared = code.place(number, self._parts.heads)
            packed = self.packed(code, shared, columns)
            with code.loop(self._parts.group) as member:
                head = self._parts.head_in(shared, member)
                for first, rows in self._blocks(code, settings, part):
                    self._write_block(code, settings, head, first, rows, packed, columns)

    def _write_block(
        self,
        code: Code,
        settings: Settings,
        head: list[tirx.Expr],
        first: tirx.Expr,
        rows: Rows,
        packed: Sequence[Tensor],
        columns: Extent,
    ) -> None:
        (keys, values), vectors = packed, self._padded(self._keys) // self.lanes
        length = columns + LINE_FLOATS if varies([columns]) else spaced(int(columns))
        scores, factors = code.scratch((rows.most, length)), code.scratch((rows.most,))
        self._score(code, settings, head, first, rows, keys, scores)
        with code.loop(rows.height) as row:
            if varies([self._keys]):  # the tiles' spare columns would read beyond a mask
                self._parts.finish_row(code, [*head, first + row], scores, row, self._keys)
            _, total = exponentiate(code, scores, row, vectors)
            code.store(factors, [row], self._parts.factor(total))
        self._mix(code, settings, head, first, rows, scores, factors, values)

    def _blocks(
        self, code: Code, settings: Settings, part: tirx.Expr
    ) -> Iterator[tuple[tirx.Expr, Rows]]:
        """The first query of each block in one part, and its queries."""
        parts, most = settings["parts"], settings["queries"]
        blocks = ceil_div(self._queries, most * parts)
        with code.loop(blocks) as block:
            number = part * blocks + block
            if varies([self._queries]):
                least = min(settings[LEAST] // parts, most // 2)
                first, end = (
                    code.held(x * self._queries // (blocks * parts)) for x in (number, number + 1)
                )
                yield first, Rows(code.held(end - first), least, most, most)
                return
            height = math.ceil(self._queries / blocks / parts)
            with code.when(number * height < self._queries):
                # The last block may overlap the one before, and stores the same values again.
                yield tirx.min(number * height, index(self._queries - height)), Rows.of(height)

    def packed(self, code: Code, head: list[tirx.Expr], columns: Extent) -> Sequence[Tensor]:
        """Keys and values, in strips as wide as a vector. Spare lanes are zeros."""
        lanes, zeros = self.lanes, code.spread(tirx.const(0, "float32"))
        keys = code.scratch((columns // lanes, self._depth, lanes))
        values = code.scratch((self._padded(self._width) // lanes, self._keys, lanes))
        for tensor, length in (keys, self._keys), (values, self._width):
            strips, steps, _ = shape_of(tensor)
            if spare := strips - length // lanes:
                with code.loops((spare, steps)) as (strip, step):
                    code.store(tensor, (length // lanes + strip, step, code.vector(0)), zeros)
        with code.loop(self._keys) as key:
            with code.loop(self._depth) as step:
                value = self._parts.value("keys", [*head, key, step])
                code.store(keys, (key // lanes, step, key % lanes), value)
            for column in code.in_lanes(self._width):
                value = self._parts.value("values", [*head, key, column])
                code.store(values, (column // lanes, key, column % lanes), value)
        return keys, values

    def _score(
        self,
        code: Code,
        settings: Settings,
        head: list[tirx.Expr],
        first: tirx.Expr,
        rows: Rows,
        keys: Tensor,
        scores: Tensor,
    ) -> None:
        tile, is_raw = Tile(*settings["tile of scores"]), varies([self._keys])
        queries = code.scratch((rows.most, self._padded(self._depth)))
        with code.loop(rows.height) as row:
            if self._depth % self.lanes:  # a narrower arithmetic takes whole vectors
                last = code.vector(self._depth // self.lanes * self.lanes)
                code.store(queries, (row, last), code.spread(tirx.const(0, "float32")))
            for step in code.in_lanes(self._depth):
                value = self._parts.value("queries", [*head, first + row, step])
                code.store(queries, (row, step), value)
            if not is_raw and self._keys % self.lanes:
                last = code.vector(self._keys // self.lanes * self.lanes)
                code.store(scores, (row, last), code.spread(tirx.const(-math.inf, "float32")))
        operands = queries, keys, self._keys
        for row, key, total in self.products(code, settings, tile, rows, *operands):
            value = total if is_raw else self._parts.logit([*head, first + row, key], total)
            code.store(scores, (row, key), value)

    def _mix(
        self,
        code: Code,
        settings: Settings,
        head: list[tirx.Expr],
        first: tirx.Expr,
        rows: Rows,
        weights: Tensor,
        factors: Tensor,
        values: Tensor,
    ) -> None:
        tile = Tile(*settings["tile of results"])
        for row, column, total in self.products(
            code, settings, tile, rows, weights, values, self._width
        ):
            self._parts.put(code, [*head, first + row, column], total, factors[row])

    def products(
        self,
        code: Code,
        settings: Settings,
        tile: Tile,
        rows: Rows,
        left: Tensor,
        right: Tensor,
        columns: Extent,
    ) -> Iterator[tuple[tirx.Expr, tirx.Expr, tirx.Expr]]:
        """The row, the column and the value of each element of a product, in vectors."""
        whole = tile.vectors * self.lanes
        with code.loop(ceil_div(columns, whole)) as panel:
            for width in [whole] if varies([columns]) else panels(code, panel, int(columns), tile):
                for _, start, height in row_tiles(code, rows, tile.rows):
                    own, strip = Tile(height, math.ceil(width / self.lanes)), panel * tile.vectors
                    sums = self.multiply_tile(code, settings, own, left, start, right, strip)
                    with code.loop(height, Kind.UNROLLED) as row:
                        for lane in code.in_tile(width):
                            column = panel * tile.vectors * self.lanes + lane
                            yield start + row, column, sums[row, lane]

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        tile: Tile,
        left: Tensor,
        first: tirx.Expr,
        right: Tensor,
        strip: tirx.Expr,
    ) -> Tensor:
        """Of the rows from the `first` on, and the columns from a `strip` on."""
        return multiply_in_runs(
            *(code, tile, shape_of(right)[1], settings["unroll"]),
            lambda row, steps: left[first + row, steps[0]],
            lambda vector, steps: right[strip + vector, steps[0], code.vector(0)],
        )

    def _padded(self, length: Extent, vectors: int = 1) -> Extent:
        return ceil_div(length, vectors * self.lanes) * vectors * self.lanes
