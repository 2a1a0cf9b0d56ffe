"""Attention, a block of queries at a time. Only that block's scores are ever stored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import tvm
from tvm import tirx

from ...cpu.cpu import Cpu
from ...loops.code import Code, Expr, Kind, index, shape_of
from ...loops.formulas import Evaluation, Formulas, written
from ...loops.loop_nest import LoopNest
from ...loops.vector_math import decay
from ...shapes.sizes import Extent, ceil_div, lower_bound, varies
from .template import LEAST, Settings, Template, nearest
from .tiles import LINE, Rows, Tile, cycles, multiply_in_runs, panels, row_tiles, spaced, tiles_for

_SCORES_BYTES = 160 << 10  # of a block, so that they stay in the second cache
_BLOCK = 24  # queries
_CHAINS = 4  # of a row's maximum, to hide the latency of each


class Attention(Template):
    """Each job packs one head's keys and values, and then takes a part of its queries."""

    def __init__(self, formulas: Formulas, cpu: Cpu, anchor: LoopNest) -> None:
        super().__init__(formulas, cpu, anchor)
        self._tensors = {name: written(nest) for name, nest in formulas.roles.items()}
        *self._heads, self._queries, self._depth = shape_of(self._tensors["queries"])
        self._keys, self._width = shape_of(self._tensors["values"])[-2:]

    @property
    def options(self) -> Mapping[str, Sequence[Any]]:
        sizes = {math.ceil(self._queries / math.ceil(self._queries / n)) for n in (12, 24, 48, 96)}
        return {
            "tile of scores": tiles_for(self.cpu, self._queries, self._keys),
            "tile of results": tiles_for(self.cpu, self._queries, self._width),
            "queries": sorted(sizes),
            "parts": [n for n in (1, 2, 3, 4, 6, 8, 12, 16) if n == 1 or 24 * n <= self._queries],
            "unroll": [1, 2, 4],
        }

    @property
    def default(self) -> Settings:
        options, heads = self.options, math.prod(self._heads)
        block = nearest(options["queries"], min(_SCORES_BYTES / 4 / self._keys, _BLOCK))

        def best(name: str, columns: int) -> Tile:
            vectors = math.ceil(columns / self.lanes)
            return min(options[name], key=lambda tile: cycles(tile, block, vectors))

        def cost(parts: int) -> float:
            packing = 16  # in queries
            return math.ceil(heads * parts / self.cpu.cores) * (self._queries / parts + packing)

        return {
            "tile of scores": best("tile of scores", self._keys),
            "tile of results": best("tile of results", self._width),
            "queries": block,
            "parts": min(options["parts"], key=cost),
            "unroll": 2,
        }

    @property
    def measure(self) -> Extent:
        return self._queries

    def for_any_size(self, settings: Settings) -> Settings:
        is_whole = settings["queries"] >= self._queries  # and so only as low as they were few
        return {**settings, "queries": max(settings["queries"], _BLOCK * is_whole)}

    def write(self, code: Code, settings: Settings) -> None:
        # Keys that vary are padded to whole tiles, so that none needs code of its own.
        vectors = settings["tile of scores"][1] if varies([self._keys]) else 1
        columns = self._padded(self._keys, vectors)
        with code.jobs(math.prod(self._heads), settings["parts"]) as (number, part):
            head = code.place(number, self._heads)
            keys, values = self._packed(code, head, columns)
            for first, rows in self._blocks(code, settings, part):
                length = columns + LINE // 4 if varies([columns]) else spaced(columns)
                scores, factors = code.scratch((rows.most, length)), code.scratch((rows.most,))
                self._score(code, settings, head, first, rows, keys, scores)
                with code.loop(rows.height) as row:
                    if varies([self._keys]):
                        self._finish_row(code, [*head, first + row], scores, row)
                    self._weigh(code, scores, row, factors)
                self._mix(code, settings, head, first, rows, scores, factors, values)

    def _blocks(self, code: Code, settings: Settings, part: Expr) -> Iterator[tuple[Expr, Rows]]:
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

    def _packed(self, code: Code, head: list[Expr], columns: Extent) -> tuple[Any, Any]:
        """Both in strips as wide as a vector. Spare lanes are zeros, which multiply quickly."""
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
                value = self._value(code, "keys", [*head, key, step])
                code.store(keys, (key // lanes, step, key % lanes), value)
            for column in code.in_lanes(self._width):
                value = self._value(code, "values", [*head, key, column])
                code.store(values, (column // lanes, key, column % lanes), value)
        return keys, values

    def _score(
        self,
        code: Code,
        settings: Settings,
        head: list[Expr],
        first: Expr,
        rows: Rows,
        keys: Any,
        scores: Any,
    ) -> None:
        tile, is_raw = Tile(*settings["tile of scores"]), varies([self._keys])
        queries = code.scratch((rows.most, self._depth))
        with code.loop(rows.height) as row:
            for step in code.in_lanes(self._depth):
                value = self._value(code, "queries", [*head, first + row, step])
                code.store(queries, (row, step), value)
            if not is_raw and self._keys % self.lanes:
                last = code.vector(self._keys // self.lanes * self.lanes)
                code.store(scores, (row, last), code.spread(tirx.const(-math.inf, "float32")))
        operands = queries, keys, self._keys
        for row, key, total in self._products(code, settings, tile, rows, *operands):
            value = total if is_raw else self._logit([*head, first + row, key], total)
            code.store(scores, (row, key), value)

    def _finish_row(self, code: Code, at: list[Expr], scores: Any, row: Expr) -> None:
        """Apart from the tiles, whose spare columns would read beyond a mask."""
        for key in code.in_lanes(self._keys):
            code.store(scores, (row, key), self._logit([*at, key], scores[row, key]))
        beyond = code.vector(self._keys)
        code.store(scores, (row, beyond), code.spread(tirx.const(-math.inf, "float32")))

    def _logit(self, at: list[Expr], score: Expr) -> Expr:
        evaluation = Evaluation(self.formulas, {self._tensors["scores"]: score})
        return evaluation.value(self._tensors["logits"], at)

    def _weigh(self, code: Code, scores: Any, row: Expr, factors: Any) -> None:
        """Turn a row of scores into weights, and leave their division to the results."""
        lanes, count = self.lanes, self._padded(self._keys) // self.lanes
        peaks = code.scratch((_CHAINS, lanes))
        for chain in range(_CHAINS):
            code.store(peaks, (chain, code.vector(0)), code.spread(tirx.min_value("float32")))
        with code.loop(ceil_div(count, _CHAINS)) as step:
            for chain in range(_CHAINS):
                at = (chain, code.vector(0))
                vector = tirx.min(step * _CHAINS + chain, index(count - 1))
                code.store(peaks, at, tirx.Max(peaks[at], scores[row, code.vector(vector * lanes)]))
        highest = reduce(tirx.Max, (peaks[chain, code.vector(0)] for chain in range(_CHAINS)))
        peak, totals = self._across(code, tirx.Max, highest), code.scratch((lanes,))
        code.store(totals, [code.vector(0)], code.spread(tirx.const(0, "float32")))
        with code.loop(count) as step, code.loop(lanes, Kind.VECTORIZED) as lane:
            weight = code.let(decay(scores[row, step * lanes + lane] - peak))
            code.store(scores, (row, step * lanes + lane), weight)
            code.store(totals, [lane], totals[lane] + weight)
        total = self._across(code, tirx.Add, totals[code.vector(0)])
        evaluation = Evaluation(self.formulas, {self._tensors["total"]: total})
        anywhere = [0] * (len(self._heads) + 1)
        factor = evaluation.value(self._tensors["factor"], anywhere)
        if lower_bound(self._keys) == 0:  # a sum over no keys is 0, and not 0 / 0
            factor = tirx.Select(index(self._keys) > 0, factor, tirx.const(0, "float32"))
        code.store(factors, [row], factor)

    def _mix(
        self,
        code: Code,
        settings: Settings,
        head: list[Expr],
        first: Expr,
        rows: Rows,
        weights: Any,
        factors: Any,
        values: Any,
    ) -> None:
        tile, tensors = Tile(*settings["tile of results"]), self._tensors
        for row, column, total in self._products(
            code, settings, tile, rows, weights, values, self._width
        ):
            known = {tensors["mixed"]: total, tensors["factor"]: factors[row]}
            at = [*head[:-1], first + row, head[-1], column]
            value = Evaluation(self.formulas, known).value(self.formulas.output, at)
            code.store(self.formulas.output, at, value)

    def _products(
        self,
        code: Code,
        settings: Settings,
        tile: Tile,
        rows: Rows,
        left: Any,
        strips: Any,
        columns: Extent,
    ) -> Any:
        """The row, the column and the value of each element of a product, in vectors."""
        whole = tile.vectors * self.lanes
        with code.loop(ceil_div(columns, whole)) as panel:
            for width in [whole] if varies([columns]) else panels(code, panel, columns, tile):
                for _, start, height in row_tiles(code, rows, tile.rows):
                    sums = multiply_in_runs(
                        code,
                        Tile(height, math.ceil(width / self.lanes)),
                        shape_of(strips)[1],
                        settings["unroll"],
                        lambda row, steps, start=start: left[start + row, steps[0]],  # type: ignore[misc]
                        lambda v, steps: strips[panel * tile.vectors + v, steps[0], code.vector(0)],
                    )
                    with code.loop(height, Kind.UNROLLED) as row:
                        for lane in code.in_tile(width):
                            column = panel * tile.vectors * self.lanes + lane
                            yield start + row, column, sums[row, lane]

    def _across(self, code: Code, combine: Any, vector: Expr) -> Expr:
        """Combine the lanes of a vector, by halves."""
        lanes, kept = self.lanes, code.scratch((self.lanes,))
        code.store(kept, [code.vector(0)], vector)
        while (lanes := lanes // 2) > 1:
            low, high = (tirx.Ramp(index(start), index(1), lanes) for start in (0, lanes))
            code.store(kept, [low], combine(kept[low], kept[high]))
        return code.let(combine(kept[0], kept[1]))

    def _value(self, code: Code, name: str, at: Sequence[Expr]) -> tvm.ir.Expr:
        return Evaluation(self.formulas).value(self._tensors[name], at)

    def _padded(self, length: Extent, vectors: int = 1) -> Extent:
        return ceil_div(length, vectors * self.lanes) * vectors * self.lanes
