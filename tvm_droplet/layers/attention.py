"""Attention as one kernel, after one matmul for all its operands.

It takes a block of queries at a time, and only that block's scores are ever stored.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op

from ..cpu.arithmetics import INT16, Arithmetic
from ..cpu.cpu import Cpu
from ..cpu.tiles import Tile
from ..graph.algebra import axes_of
from ..graph.constants import constant
from ..graph.origins import name_for, origin_of
from ..graph.patterns import Found, Graph, array_of, sizes_of
from ..graph.relax_graph import OPAQUE, named, operator_of
from ..loops.code import Code, Kind, Tensor, index, shape_of
from ..loops.formulas import Evaluation, Formulas, role, written
from ..loops.lanes import across_lanes
from ..loops.rounding import LONGEST_RUN
from ..loops.tiles import LINE_FLOATS, Rows, multiply_in_runs, panels, row_tiles, spaced
from ..loops.vector_math import decay
from ..shapes.sizes import Extent, ceil_div, is_at_most, lower_bound, size_of, varies
from .knob import CountKnob, Knob, RankedKnob, Settings, nearest
from .layer import LEAST, Layer

_BLOCK = 24  # queries
_PACKING_QUERIES = 16  # that take as long as packing a head's keys and values
_CHAINS = 4  # of a row's maximum, to hide the latency of each
_LEAST_QUERIES = 8  # for fewer, packing the keys costs more than the rest
_ON_SCORES = {
    **{"add": topi.add, "subtract": topi.subtract, "multiply": topi.multiply},
    **{"divide": topi.divide, "where": topi.where},
}
_MOST_STEPS = 6

#: An element-wise call between the scores and the softmax, and which operand the scores are.
_Step = tuple[Found, int]


@dataclass(frozen=True)
class _Operand:
    """Queries, keys or values, with the axes (batch, head, position, feature)."""

    shape: list[Extent]
    source: relax.Expr
    axes: list[int]  # which of the source's each is
    scale: float = 1.0
    start: int | None = None  # of its columns, if the source has heads and features in one axis

    def stage(self, name: str, tensor: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            at = [i[self.axes.index(axis)] for axis in range(len(i))]
            if self.start is not None:
                at[2:] = [self.start + at[2] * self.shape[self.axes.index(3)] + at[3]]
            return tensor(*at) if self.scale == 1 else tensor(*at) * self.scale

        return te.compute(self.shape, element, **role(name))


class Attention(Layer):
    """Each job packs one head's keys and values, and then takes a part of its queries."""

    role = "attention"
    spans: ClassVar[str | None] = "nn.softmax"

    @classmethod
    def gather(cls, graph: Graph, call: relax.Call) -> relax.Expr | None:
        return _gathered(graph, call)

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        self._tensors = {name: written(nest) for name, nest in formulas.roles.items()}
        *self._heads, self._queries, self._depth = shape_of(self._tensors["queries"])
        self._keys, self._width = shape_of(self._tensors["values"])[-2:]

    def make_knobs(self) -> list[Knob]:
        queries, heads = int(self._queries), int(math.prod(self._heads))
        sizes = sorted({ceil_div(queries, ceil_div(queries, n)) for n in (12, 24, 48, 96)})
        # A block's scores share the second cache with the keys and the values.
        fitting = self.cpu.caches.usable_second / 2 / (4 * self._keys)
        block = nearest(sizes, min(fitting, _BLOCK))
        parts = [n for n in (1, 2, 3, 4, 6, 8, 12, 16) if n == 1 or _BLOCK * n <= queries]

        def tile_knob(name: str, columns: int) -> Knob:
            tiles, vectors = (
                self.microkernel.tiles(self.cpu, queries, columns),
                ceil_div(columns, self.lanes),
            )
            best = min(tiles, key=lambda tile: self.microkernel.cycles(tile, block, vectors))
            return RankedKnob(name, tiles, best)

        def cost(count: int) -> float:
            return ceil_div(heads * count, self.cpu.cores) * (queries / count + _PACKING_QUERIES)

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
        is_whole = settings["queries"] >= self._queries  # and so only as low as they were few
        return {**settings, "queries": max(settings["queries"], _BLOCK)} if is_whole else settings

    def write(self, code: Code, settings: Settings) -> None:
        # Keys that vary are padded to whole tiles, so that none needs code of its own.
        vectors = settings["tile of scores"][1] if varies([self._keys]) else 1
        columns = self._padded(self._keys, vectors)
        with code.jobs(math.prod(self._heads), settings["parts"]) as (number, part):
            head = code.place(number, self._heads)
            keys, values = self.packed(code, head, columns)
            for first, rows in self._blocks(code, settings, part):
                length = columns + LINE_FLOATS if varies([columns]) else spaced(int(columns))
                scores, factors = code.scratch((rows.most, length)), code.scratch((rows.most,))
                self._score(code, settings, head, first, rows, keys, scores)
                with code.loop(rows.height) as row:
                    if varies([self._keys]):
                        self._finish_row(code, [*head, first + row], scores, row)
                    self._weigh(code, scores, row, factors)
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
                value = self._value(code, "queries", [*head, first + row, step])
                code.store(queries, (row, step), value)
            if not is_raw and self._keys % self.lanes:
                last = code.vector(self._keys // self.lanes * self.lanes)
                code.store(scores, (row, last), code.spread(tirx.const(-math.inf, "float32")))
        operands = queries, keys, self._keys
        for row, key, total in self.products(code, settings, tile, rows, *operands):
            value = total if is_raw else self._logit([*head, first + row, key], total)
            code.store(scores, (row, key), value)

    def _finish_row(self, code: Code, at: list[tirx.Expr], scores: Tensor, row: tirx.Expr) -> None:
        """Apart from the tiles, whose spare columns would read beyond a mask."""
        for key in code.in_lanes(self._keys):
            code.store(scores, (row, key), self._logit([*at, key], scores[row, key]))
        beyond = code.vector(self._keys)
        code.store(scores, (row, beyond), code.spread(tirx.const(-math.inf, "float32")))

    def _logit(self, at: list[tirx.Expr], score: tirx.Expr) -> tirx.Expr:
        evaluation = Evaluation(self.formulas, {self._tensors["scores"]: score})
        return evaluation.value(self._tensors["logits"], at)

    def _weigh(self, code: Code, scores: Tensor, row: tirx.Expr, factors: Tensor) -> None:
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
        peak, totals = across_lanes(code, tirx.Max, [highest]), code.scratch((lanes,))
        code.store(totals, [code.vector(0)], code.spread(tirx.const(0, "float32")))
        with code.loop(count) as step, code.loop(lanes, Kind.VECTORIZED) as lane:
            weight = code.let(decay(scores[row, step * lanes + lane] - peak))
            code.store(scores, (row, step * lanes + lane), weight)
            code.store(totals, [lane], totals[lane] + weight)
        total = across_lanes(code, tirx.Add, [totals[code.vector(0)]])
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
        head: list[tirx.Expr],
        first: tirx.Expr,
        rows: Rows,
        weights: Tensor,
        factors: Tensor,
        values: Tensor,
    ) -> None:
        tile, tensors = Tile(*settings["tile of results"]), self._tensors
        for row, column, total in self.products(
            code, settings, tile, rows, weights, values, self._width
        ):
            known = {tensors["mixed"]: total, tensors["factor"]: factors[row]}
            at = [*head[:-1], first + row, head[-1], column]
            value = Evaluation(self.formulas, known).value(self.formulas.output, at)
            code.store(self.formulas.output, at, value)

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

    def _value(self, code: Code, name: str, at: Sequence[tirx.Expr]) -> tirx.Expr:
        return Evaluation(self.formulas).value(self._tensors[name], at)

    def _padded(self, length: Extent, vectors: int = 1) -> Extent:
        return ceil_div(length, vectors * self.lanes) * vectors * self.lanes


def _gathered(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if operator_of(call) != "matmul" or len(shape := sizes_of(call.args[0]) or []) != 4:
        return None
    weights, mends_rows = _without_mending(graph, call.args[0])
    # The mending reads them twice.
    readers = 2 if mends_rows else 1
    reshape = graph.producer(weights, "reshape", readers=readers)
    softmax = (
        graph.producer(reshape.args[0], "nn.softmax")
        if reshape
        else graph.producer(weights, "nn.softmax", readers=readers)
    )
    if not softmax or int(softmax.attrs.axis) not in (-1, softmax.ty.ndim - 1):
        return None
    reshape = graph.producer(softmax.args[0], "reshape")
    logits = reshape.args[0] if reshape else softmax.args[0]
    if (sizes_of(softmax) or [0])[-1] != shape[-1] or is_at_most(shape[-2], _LEAST_QUERIES - 1):
        return None
    if not (found := _scores(graph, logits, list(shape), _MOST_STEPS)):
        return None
    product, steps = found
    values = *product.args, call.args[1]
    if any(len(sizes := sizes_of(x) or ()) != 4 or sizes[:2] != shape[:2] for x in values):
        return None
    if varies([product.args[0].ty.shape[3], call.ty.shape[3]]):
        return None
    orders = [0, 1, 2, 3], [0, 1, 3, 2], [0, 1, 2, 3]
    operands = _merged(graph, [_traced(graph, x, a) for x, a in zip(values, orders, strict=True)])
    others = [x for step, own in steps for i, x in enumerate(step.args) if i != own]
    inputs = list(dict.fromkeys([*(operand.source for operand in operands), *others]))

    def kernel(*tensors: te.Tensor) -> te.Tensor:
        return formula(operands, steps, mends_rows, dict(zip(inputs, tensors, strict=True)).get)

    result = graph.emit(graph.call_te(kernel, *inputs, **named("attention", OPAQUE)))
    return op.permute_dims(result, [0, 2, 1, 3])


def _without_mending(graph: Graph, weights: relax.Expr) -> tuple[relax.Expr, bool]:
    """PyTorch gives zeros to a query whose keys are all masked, by replacing the NaNs."""
    if (where := graph.producer(weights, "where")) and sizes_of(where.args[2]) == sizes_of(where):
        test, zero = graph.producer(where.args[0], "isnan"), array_of(where.args[1])
        if test and test.args[0].same_as(where.args[2]) and zero is not None and not zero.any():
            return where.args[2], True
    return weights, False


def _scores(
    graph: Graph, value: relax.Expr, shape: list[Extent], most: int
) -> tuple[Found, list[_Step]] | None:
    if sizes_of(value) != shape:
        return None
    if product := graph.producer(value, "matmul"):
        return product, []
    call = graph.producer(value, *_ON_SCORES) if most else None
    for position, operand in enumerate(call.args if call else ()):
        if found := _scores(graph, operand, shape, most - 1):
            assert call is not None
            term = array_of(call.args[1 - position]) if operator_of(call) == "add" else None
            adds_zeros = term is not None and not term.any()
            return found if adds_zeros else (found[0], [*found[1], (call, position)])
    return None


def _traced(graph: Graph, value: relax.Expr, axes: list[int]) -> _Operand:
    """Back through the transpositions and scales that the kernel can do as it reads."""
    operand = _Operand([size_of(value.ty.shape[axis]) for axis in axes], value, axes)
    while call := graph.producer(operand.source, "permute_dims", "multiply"):
        if operator_of(call) == "permute_dims":
            axes = [axes_of(call)[axis] for axis in operand.axes]
            operand = replace(operand, source=call.args[0], axes=axes)
        elif (factor := array_of(call.args[1])) is not None and factor.size == 1:
            if sizes_of(call.args[0]) != sizes_of(call):
                break
            operand = replace(operand, source=call.args[0], scale=operand.scale * factor.item())
        else:
            break
    return operand


def _merged(graph: Graph, operands: list[_Operand]) -> list[_Operand]:
    """Those that are projections of one tensor become the columns of one matmul."""
    groups: dict[relax.Expr, dict[int, tuple[np.ndarray, np.ndarray]]] = {}
    for number, operand in enumerate(operands):
        if found := _projection(graph, operand.source):
            groups.setdefault(found[0], {})[number] = found[1:]
    for x, group in groups.items():
        if len(group) > 1:
            weights, bias = (
                constant(np.hstack(part)) for part in zip(*group.values(), strict=True)
            )
            name = name_for(origin_of(operands[number].source) for number in group)
            source, start = graph.builder.emit(op.add(op.matmul(x, weights), bias), name), 0
            for number, (own, _) in group.items():
                operands[number] = replace(operands[number], source=source, start=start)
                start += own.shape[1]
    return operands


def _projection(
    graph: Graph, value: relax.Expr
) -> tuple[relax.Expr, np.ndarray, np.ndarray] | None:
    """The input, the weights and the bias of a matmul whose columns are split by head."""
    shape, reshape = sizes_of(value) or [], graph.producer(value, "reshape")
    if not reshape or sizes_of(value := reshape.args[0]) != [*shape[:2], math.prod(shape[2:])]:
        return None
    bias = np.zeros(math.prod(shape[2:]), "float32")
    if call := graph.producer(value, "add"):
        term, value = call.args if array_of(call.args[0]) is not None else list(call.args)[::-1]
        if (array := array_of(term)) is None or array.shape != bias.shape:
            return None
        bias = array
    product = graph.producer(value, "matmul")
    weights = array_of(product.args[1]) if product else None
    if not product or weights is None or weights.shape[1:] != bias.shape:
        return None
    return (
        (product.args[0], weights, bias) if sizes_of(product) == sizes_of(reshape.args[0]) else None
    )


def formula(
    operands: list[_Operand], steps: list[_Step], mends_rows: bool, tensor_of: Callable
) -> te.Tensor:
    """Its result has the axes (batch, position, head, feature), as the next layer wants them."""
    names = "queries", "keys", "values"
    q, k, v = (x.stage(name, tensor_of(x.source)) for name, x in zip(names, operands, strict=True))
    rows, count = q.shape[:3], k.shape[2]

    def over(
        extent: tirx.Expr, shape: Sequence[tirx.Expr], name: str, combine: Callable, term: Callable
    ) -> te.Tensor:
        r = te.reduce_axis((0, extent), "k")
        return te.compute(shape, lambda *i: combine(term(r, *i), r), **role(name))

    def score(r: tirx.Var, b: tirx.Var, h: tirx.Var, i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        return q(b, h, i, r) * k(b, h, j, r)

    biased = over(q.shape[3], [*rows, count], "scores", te.sum, score)
    for call, own in steps:
        inputs = [biased if at == own else tensor_of(x) for at, x in enumerate(call.args)]
        biased = _ON_SCORES[operator_of(call)](*inputs)
    logits = te.compute(biased.shape, lambda *i: biased(*i), **role("logits"))
    peak = over(count, rows, "peak", te.max, lambda r, *i: logits(*i, r))
    weights = te.compute(logits.shape, lambda *i: te.exp(logits(*i) - peak(*i[:3])), name="weights")
    total = over(count, rows, "total", te.sum, lambda r, *i: weights(*i, r))
    factor = te.compute(rows, lambda *i: 1.0 / total(*i), **role("factor"))
    mixed = over(
        *(count, [*rows, v.shape[3]], "mixed", te.sum),
        lambda r, b, h, i, f: weights(b, h, i, r) * v(b, h, r, f),
    )

    def element(b: tirx.Var, i: tirx.Var, h: tirx.Var, f: tirx.Var) -> tirx.Expr:
        value = mixed(b, h, i, f) * factor(b, h, i)
        # By its bits, so that one test finds both a NaN and an infinity.
        is_finite = (tirx.reinterpret("int32", factor(b, h, i)) & 0x7FFFFFFF) < 0x7F800000
        return tirx.Select(is_finite, value, 0.0) if mends_rows else value

    return te.compute([rows[0], rows[2], rows[1], v.shape[3]], element, **role(Attention.role))
