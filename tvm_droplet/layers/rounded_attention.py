"""Attention with both of its products in 16-bit integers. The softmax stays in floats."""

from collections.abc import Iterator
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import SBlock

from ..cpu.microkernels import WORDS
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..graph.relax_graph import operator_of
from ..loops.code import Code, Tensor, index, shape_of
from ..loops.formulas import ROLE, Formulas
from ..loops.rounding import ROWS_TOGETHER, Rounded, WordGauge, gauged, round_runs, rounded
from ..loops.tiles import Rows, multiply
from ..shapes.sizes import Extent, ceil_div, upper_bound, varies
from .attention import Attention
from .context import Context
from .knob import Settings
from .rounded_weights import MICROKERNEL

_HALF_BITS = 16


class _Strips(NamedTuple):
    """Keys or values."""

    pairs: Tensor  # by strip and pair of terms, a vector of words that each hold both
    steps: Tensor  # by strip and lane
    terms: Extent


class RoundedAttention(Attention):
    """Each query and each row of weights has a scale, and so has each key and each feature."""

    spans, microkernel, is_rounded = None, WORDS, True

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if context.microkernel is not WORDS or operator_of(call) != "call_tir":
            return None
        func = graph.kernel(call)
        if not isinstance(func, tirx.PrimFunc) or not Attention.owns(Formulas(func)):
            return None

        def noted(block: SBlock) -> SBlock:
            if block.annotations.get(ROLE) != cls.role:
                return block
            parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body
            return SBlock(*parts, annotations={**block.annotations, MICROKERNEL: WORDS.name})

        func = func.with_body(tvm_ffi.structural_map(func.body, (SBlock, noted)))
        kernel = graph.builder.add_func(tvm.s_tir.renew_defs(func), "int16_attention")
        return relax.Call(call.op, [kernel, *call.args[1:]], call.attrs, call.ty_args)

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        anchor = formulas.roles.get(cls.role)
        return anchor is not None and MICROKERNEL in anchor.block.annotations

    def packed(self, code: Code, head: list[tirx.Expr], columns: Extent) -> list[_Strips]:
        return [_in_pairs(code, floats) for floats in super().packed(code, head, columns)]

    def products(
        self,
        code: Code,
        settings: Settings,
        tile: Tile,
        rows: Rows,
        left: Tensor,
        right: _Strips,
        columns: Extent,
    ) -> Iterator[tuple[tirx.Expr, tirx.Expr, tirx.Expr]]:
        vectors = ceil_div(right.terms, code.lanes)
        room = ceil_div(rows.most, ROWS_TOGETHER) * ROWS_TOGETHER
        words = code.scratch((room, vectors * code.lanes), "int16")
        operand = Rounded.around(code, words, room)
        with code.loop(ceil_div(rows.height, ROWS_TOGETHER)) as group:
            first, last = group * ROWS_TOGETHER, index(rows.height - 1)
            round_runs(
                code,
                lambda row, term: left[tirx.min(first + row, last), code.vector(term)],
                *(ROWS_TOGETHER, vectors, operand, first),
                lambda row, term: (first + row, term),
                keeps_signs=False,  # as the softmax would not
            )
        yield from super().products(code, settings, tile, rows, operand, right, columns)

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        tile: Tile,
        left: Rounded,
        first: tirx.Expr,
        right: _Strips,
        strip: tirx.Expr,
    ) -> Tensor:
        def inputs(row: int, at: list[tirx.Expr]) -> tirx.Expr:
            return left.integers[first + row, code.vector(2 * at[0], 2)]

        def weights(vector: int, at: list[tirx.Expr]) -> tirx.Expr:
            pairs = right.pairs[strip + vector, at[0], code.vector(0)]
            return tirx.reinterpret(f"int16x{2 * code.lanes}", pairs)

        steps = [ceil_div(right.terms, 2)]
        sums = multiply(code, WORDS, tile, steps, settings["unroll"], inputs, weights)
        totals = code.scratch(shape_of(sums))
        for row in range(tile.rows):
            for vector in range(tile.vectors):
                at = row, code.vector(vector * code.lanes)
                value = sums[at].astype(f"float32x{code.lanes}")
                value *= code.spread(left.steps[first + row])
                code.store(totals, at, value * right.steps[strip + vector, code.vector(0)])
        return totals


def _in_pairs(code: Code, floats: Tensor) -> _Strips:
    """A column lies in one lane of its strip, so nothing has to go across the lanes."""
    (count, terms, _), lanes, gauge = shape_of(floats), code.vector(0), WordGauge()
    pairs = code.scratch((count, ceil_div(terms, 2), code.lanes), "int32")
    steps = code.scratch((count, code.lanes))
    with code.loop(count) as strip:
        readings = gauged(code, gauge, terms, lambda term: floats[strip, term, lanes])
        step = gauge.scale(code, readings, upper_bound(terms)).step
        code.store(steps, (strip, lanes), step)
        inverse = code.let(code.spread(tirx.const(1, "float32")) / step)

        def lower_half(term: tirx.Expr) -> tirx.Expr:
            mask = code.spread(tirx.const((1 << _HALF_BITS) - 1, "int32"))
            return rounded(floats[strip, term, lanes], inverse) & mask

        with code.loop(terms // 2) as pair:
            upper = lower_half(2 * pair + 1) << code.spread(tirx.const(_HALF_BITS, "int32"))
            code.store(pairs, (strip, pair, lanes), lower_half(2 * pair) | upper)
        if varies([terms]) or terms % 2:
            with code.loop(terms % 2):
                code.store(pairs, (strip, terms // 2, lanes), lower_half(index(terms - 1)))
    return _Strips(pairs, steps, terms)
