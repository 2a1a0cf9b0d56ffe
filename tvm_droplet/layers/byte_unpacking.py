"""A matmul of few bits whose file asks for its activations in bytes.

They are rounded in the call, with a scale for each run of a row. A run's products are summed in
integers, and then scaled and added to the others in floats. The formula leaves the rounding out.
"""

import math
from functools import partial
from typing import NamedTuple

from tvm import relax, tirx

from ..cpu.cpu import Cpu
from ..cpu.microkernels.levels import BY_BITS, LONGEST_RUN
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..graph.relax_graph import named
from ..loops.code import Code, Tensor
from ..loops.formulas import Evaluation, Formulas
from ..loops.lanes import across_lanes, like
from ..loops.rounding import Rounded, round_runs
from ..loops.tiles import Ahead, multiply
from ..shapes.sizes import Extent
from .blocked import Panel
from .context import Context
from .dense import Dense
from .few_bits import WORD_BYTES, as_float
from .knob import Knob, Settings, fixed, switch
from .unpacking import few_bits_in, formula

_ZERO = "droplet.bytes_with_zero"  # an annotation of its sums, with the weights' shared zero point
_WIDEST_VECTOR = 16


class _Bytes(NamedTuple):
    rounded: Rounded
    #: For each run, what the weights' zero points take off its products: see `_offsets`.
    offsets: Tensor


class ByteUnpacking(Dense):
    is_rounded = True

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if not context.may_take_bytes or not (weights := few_bits_in(graph, call)):
            return None
        (_, size, columns), packing = weights.levels.shape, weights.packing
        is_fast = BY_BITS[packing.bits].runs_on(context.cpu) and size % _WIDEST_VECTOR == 0
        if not (weights.takes_bytes and is_fast and packing.shared_zero.is_integer()):
            return None
        kernel = partial(formula, columns, packing, {_ZERO: str(int(packing.shared_zero))})
        return graph.call_te(kernel, call.args[0], *weights.packed(context), **named("byte_matmul"))

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and _ZERO in formulas.roles[cls.role].block.annotations

    def __init__(self, formulas: Formulas, cpu: Cpu) -> None:
        super().__init__(formulas, cpu)
        read = [x.source for x in formulas.nests[self.weights].block.reads]
        self.weights, self._scales, *zeros = (x for x in formulas.params if x in read)
        self._zeros, self._shared_zero = (
            next(iter(zeros), None),
            int(self.anchor.block.annotations[_ZERO]),
        )
        _, words, places = self.steps
        self.microkernel = BY_BITS[8 * WORD_BYTES // places]
        self._run = math.gcd(words * places, LONGEST_RUN)  # its terms
        self._runs, self._places = self.depth // self._run, places

    @property
    def packed_depth(self) -> int:
        return self.depth // self._places

    def make_knobs(self) -> list[Knob]:
        own = [fixed("copy", False), fixed("unroll", 1), switch("prefetch", True)]
        own.append(switch("stream", False, "prefetch"))
        by_name = {knob.name: knob for knob in own}
        return [by_name.get(knob.name, knob) for knob in super().make_knobs()]

    def prepares(self, settings: Settings) -> bool:
        return True

    def new_operand(self, code: Code, rows: Extent) -> _Bytes:
        integers, runs = code.scratch((rows, self.depth), "int8"), [rows * self._runs]
        offsets = code.scratch(runs, "int32" if self._zeros is None else "float32")
        return _Bytes(Rounded(integers, code.scratch(runs), None), offsets)

    def prepare(
        self, code: Code, settings: Settings, row: tirx.Expr, operand: _Bytes, place: tirx.Expr
    ) -> None:
        floats, at = code.scratch([self.depth]), code.place(row, self.row_shape)
        for term in code.in_lanes(self.depth):
            value = Evaluation(self.formulas).value(self.sums.factors[0], [*at, term])
            code.store(floats, [term], value)
        round_runs(
            *(code, lambda run, term: floats[code.vector(run * self._run + term)]),
            *(self._runs, self._run // code.lanes, operand.rounded, place * self._runs),
            lambda run, term: (place, run * self._run + term),
            keeps_signs=False,
        )
        self._offsets(code, operand, place)

    def _offsets(self, code: Code, operand: _Bytes, place: tirx.Expr) -> None:
        """The sum of a run's bytes: less, times a shared zero point, or else times its step."""
        width, (integers, steps, _) = math.gcd(self._runs, code.lanes), operand.rounded

        def sums_of(run: tirx.Expr) -> tirx.Expr:
            terms = range(0, self._run, code.lanes)
            vectors = (integers[place, code.vector(run * self._run + term)] for term in terms)
            first, *others = (vector.astype(f"int32x{code.lanes}") for vector in vectors)
            return sum(others, first)

        with code.loop(self._runs // width) as batch:
            sums = across_lanes(code, tirx.Add, [sums_of(batch * width + n) for n in range(width)])
            start = place * self._runs + batch * width
            at = code.vector(start, width) if width > 1 else start
            if self._zeros is None:
                code.store(operand.offsets, [at], sums * like(sums, -self._shared_zero))
            else:
                code.store(operand.offsets, [at], sums.astype(str(steps[at].ty)) * steps[at])

    def prefetching(self, code, settings, panel, size):  # type: ignore[no-untyped-def]
        return lambda start, tile: None

    def multiply_tile(
        self,
        code: Code,
        settings: Settings,
        operand: _Bytes,
        panel: Panel,
        start: tirx.Expr,
        tile: Tile,
        ahead: Ahead | None,
    ) -> Tensor:
        totals, lanes = code.scratch((tile.rows, tile.vectors * code.lanes)), code.lanes
        for row in range(tile.rows):
            for first in range(0, tile.vectors * lanes, lanes):
                code.store(totals, (row, code.vector(first)), code.spread(tirx.const(0, "float32")))
        first_row, strip = panel.offset + start, panel.column // lanes
        with code.loop(self._runs) as run:
            if settings["prefetch"]:
                self._fetch(code, settings, strip, tile.vectors, run)
            sums = self._sums_of_run(code, operand, first_row, strip, tile, run)
            for vector in range(tile.vectors):
                block = strip + vector, run // (self._runs // self.steps[0]), code.vector(0)
                scale = code.let(as_float(self._scales[block]))
                for row in range(tile.rows):
                    at, own = (
                        (row, code.vector(vector * lanes)),
                        (first_row + row) * self._runs + run,
                    )
                    offset, step = (
                        code.spread(x[own]) for x in (operand.offsets, operand.rounded.steps)
                    )
                    whole = self.microkernel.finish(sums[at], code.features)
                    if self._zeros is None and not self.microkernel.sums_in_words(
                        lanes, code.features
                    ):
                        whole += offset
                    value = whole.astype(f"float32x{lanes}") * step
                    if self._zeros is not None:
                        value -= self._zeros[block].astype(f"float32x{lanes}") * offset
                    code.store(totals, at, value * scale + totals[at])
        return totals

    def _fetch(
        self, code: Code, settings: Settings, strip: tirx.Expr, vectors: int, run: tirx.Expr
    ) -> None:
        import os

        words = self._run // self._places * code.lanes * vectors  # that a tile takes in a run
        mode = os.environ.get("PF", "panel")
        once = settings["stream"]
        if mode == "panel":
            first = (strip + vectors) * self.packed_depth * code.lanes + run * words
            for line in range(0, words, 16):
                code.prefetch(self.weights, first + line, is_read_once=once)
            per = self.steps[0] * code.lanes
            for line in range(0, vectors * code.lanes, 64 // self._scales.dtype.itemsize):
                code.prefetch(
                    self._scales,
                    (strip + vectors) * per + run * (vectors * per // self._runs) + line,
                    is_read_once=once,
                )

    def _sums_of_run(
        self,
        code: Code,
        operand: _Bytes,
        first_row: tirx.Expr,
        strip: tirx.Expr,
        tile: Tile,
        run: tirx.Expr,
    ) -> Tensor:
        words, halves = self._run // self._places, self._places // WORD_BYTES
        in_block = self._runs // self.steps[0]

        def inputs(row: int, steps: list[tirx.Expr]) -> tirx.Expr:
            term = run * self._run + (steps[0] * halves + steps[1]) * WORD_BYTES
            return operand.rounded.integers[first_row + row, code.vector(term, WORD_BYTES)]

        def levels(vector: int, steps: list[tirx.Expr]) -> tirx.Expr:
            word = run % in_block * words + steps[0]
            packed = self.weights[strip + vector, run // in_block, word, code.vector(0)]
            return self.microkernel.unpack(packed, steps[1])

        def offset(row: int) -> tirx.Expr:
            return operand.offsets[(first_row + row) * self._runs + run]

        is_free = self._zeros is None and self.microkernel.sums_in_words(code.lanes, code.features)
        shape = tile, [words, halves], words * halves
        return multiply(
            code, self.microkernel, *shape, inputs, levels, start=offset if is_free else None
        )
