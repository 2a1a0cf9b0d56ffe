"""Attention for a few queries, as a decoder's step has. It reads keys and values where they lie.

A job takes one query in all the heads of a group, and a part of their keys, so that each key is
read once and any number of cores have work. The parts' results are then weighed against each other.
"""

import math
from functools import reduce
from typing import NamedTuple

import tvm
from tvm import tirx

from ..cpu.cpu import Cpu
from ..cpu.microkernels import FLOAT32
from ..cpu.tiles import Tile
from ..loops.code import Code, Kind, Tensor, index
from ..loops.lanes import across_lanes
from ..loops.loop_nest import nodes_of
from ..loops.softmax import exponentiate
from ..loops.tiles import LINE_FLOATS, Rows, multiply_in_runs, row_tiles
from ..loops.vector_math import decay
from ..shapes.sizes import ceil_div, usual
from .attention_parts import AttentionParts
from .knob import CountKnob, Knob, RankedKnob, Settings, switch

KEY_PARTS = "parts of keys"  # the knob by which its settings are known
_LARGEST_UNROLLED_GROUP = 8
_MANY_RESULTS = 1 << 13  # from which on the cores share their joining
_KEYS_AHEAD = 16


class _Job(NamedTuple):
    shared: list[tirx.Expr]  # a sequence, and a head of the keys
    query: tirx.Expr
    first: tirx.Expr  # of its keys
    count: tirx.Expr


class DirectAttention:
    def __init__(self, parts: AttentionParts, cpu: Cpu) -> None:
        self._parts, self._cpu, self._lanes = parts, cpu, cpu.lanes()
        self._rows = [*parts.heads, parts.queries]
        #: Where a part's results are followed by its highest score and the sum of its weights.
        self._peak = ceil_div(parts.width, self._lanes) * self._lanes
        self._total = self._peak + 1

    def knobs(self) -> list[Knob]:
        tiles, cores = (
            FLOAT32.tiles(self._cpu, self._parts.group, self._parts.width),
            self._cpu.cores,
        )
        even = cores // math.gcd(cores, int(math.prod(self._rows)))
        return [
            RankedKnob("tile", tiles, tiles[0]),
            CountKnob(KEY_PARTS, sorted({1, even, cores, 2 * cores}), even),
            switch("prefetch", self._cpu.habits.prefetches),
        ]

    def write(self, code: Code, settings: Settings) -> None:
        parts, count, lanes = self._parts, settings[KEY_PARTS], self._lanes
        rows, each = math.prod(self._rows), ceil_div(parts.keys, count * lanes) * lanes
        results = code.scratch((rows, count, parts.group, self._peak + LINE_FLOATS))
        with code.jobs(rows, count) as (row, part):
            *shared, query = code.place(row, self._rows)
            first = code.held(part * index(each))
            own = tirx.min(tirx.max(index(parts.keys) - first, index(0)), index(each))
            job = _Job(shared, query, first, code.held(own))
            scores = code.scratch((parts.group, each + lanes))
            self._score(code, settings, job, scores)
            with code.loop(parts.group) as member:
                at = [*parts.head_in(shared, member), query]
                parts.finish_row(code, at, scores, member, job.count, first)
                peak, total = exponentiate(code, scores, member, ceil_div(job.count, lanes))
                code.store(results, (row, part, member, self._peak), peak)
                code.store(results, (row, part, member, self._total), total)
            self._mix(code, Tile(*settings["tile"]), job, scores, results, (row, part))
        is_large = usual(rows) * count * parts.group * parts.width >= _MANY_RESULTS
        extents = rows, parts.group
        with code.jobs(*extents) if is_large else code.loops(extents) as (row, member):
            self._join(code, results, row, member)

    def _score(self, code: Code, settings: Settings, job: _Job, scores: Tensor) -> None:
        """Each lane sums a share of the features, and then each key gets a lane."""
        parts, lanes, last = self._parts, self._lanes, index(self._parts.keys - 1)
        queries = code.scratch((parts.group, parts.depth))
        with code.loop(parts.group) as member:
            for step in code.in_lanes(parts.depth):
                at = [*parts.head_in(job.shared, member), job.query, step]
                code.store(queries, (member, step), parts.value("queries", at))
        kind = Kind.UNROLLED if parts.group <= _LARGEST_UNROLLED_GROUP else Kind.SERIAL
        with code.loop(ceil_div(job.count, lanes)) as block:
            sums = code.scratch((parts.group, lanes, lanes))
            with code.loop(lanes) as number:
                key = code.let(tirx.min(job.first + block * lanes + number, last))
                if settings["prefetch"]:
                    self._fetch(code, "keys", job, tirx.min(key + _KEYS_AHEAD, last), parts.depth)
                    self._fetch(code, "values", job, key, parts.width)
                with code.loop(parts.group, kind) as member:
                    own = code.scratch((lanes,))
                    code.store(own, [code.vector(0)], code.spread(tirx.const(0, "float32")))
                    for step in code.in_lanes(parts.depth):
                        term = queries[member, step] * parts.value("keys", [*job.shared, key, step])
                        code.store(own, [code.lane], term + own[code.lane])
                    code.store(sums, (member, number, code.vector(0)), own[code.vector(0)])
            with code.loop(parts.group) as member:
                vectors = [sums[member, number, code.vector(0)] for number in range(lanes)]
                total = across_lanes(code, tirx.Add, vectors)
                code.store(scores, (member, code.vector(block * lanes)), total)

    def _fetch(self, code: Code, name: str, job: _Job, key: tirx.Expr, length: int) -> None:
        for feature in range(0, length, LINE_FLOATS):
            value = self._parts.value(name, [*job.shared, key, feature])
            for load in nodes_of(value, tvm.ir.TensorLoad):
                if "float" in str(load.ty):
                    code.prefetch_element(load, is_read_once=False)

    def _mix(
        self,
        code: Code,
        tile: Tile,
        job: _Job,
        weights: Tensor,
        results: Tensor,
        at: tuple[tirx.Expr, tirx.Expr],
    ) -> None:
        parts, lanes = self._parts, self._lanes

        def values(column: int, key: tirx.Expr) -> tirx.Expr:
            vector = code.scratch((lanes,))
            code.store(vector, [code.vector(0)], code.spread(tirx.const(0, "float32")))
            for lane in code.in_tile(min(lanes, parts.width - column)):
                place = [*job.shared, job.first + key, column + lane]
                code.store(vector, [lane], parts.value("values", place))
            return vector[code.vector(0)]

        def write_panel(column: int, start: tirx.Expr, own: Tile) -> None:
            sums = multiply_in_runs(
                *(code, own, job.count, 1),
                lambda row, steps: weights[start + row, steps[0]],
                lambda vector, steps: values(column + vector * lanes, steps[0]),
            )
            for row in range(own.rows):
                for first in range(0, own.vectors * lanes, lanes):
                    place = (*at, start + row, code.vector(column + first))
                    code.store(results, place, sums[row, code.vector(first)])

        for column in range(0, self._peak, tile.vectors * lanes):
            vectors = min(tile.vectors, (self._peak - column) // lanes)
            for _, start, height in row_tiles(code, Rows.of(parts.group), tile.rows):
                write_panel(column, start, Tile(height, vectors))

    def _join(self, code: Code, results: Tensor, row: tirx.Expr, member: tirx.Expr) -> None:
        parts, numbers = self._parts, range(int(results.shape[1]))
        peaks = [results[row, part, member, self._peak] for part in numbers]
        highest, shares = code.let(reduce(tirx.Max, peaks)), code.scratch((len(peaks),))
        for part in numbers:
            code.store(shares, [part], decay(peaks[part] - highest))

        def weighed(column: tirx.Expr) -> tirx.Expr:
            terms = (shares[part] * results[row, part, member, column] for part in numbers)
            return reduce(tirx.Add, terms)

        factor = code.let(parts.factor(weighed(index(self._total))))
        *shared, query = code.place(row, self._rows)
        for column in code.in_lanes(parts.width):
            at = [*parts.head_in(shared, member), query, column]
            parts.put(code, at, weighed(column), factor)
