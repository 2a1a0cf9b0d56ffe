"""A matmul of few bits whose file asks for its activations in bytes.

They are rounded in the call, with a scale for each run of a row. A run's products are summed in
integers, and then scaled and added to the others in floats. The formula leaves the rounding out.
"""

import math
from functools import partial
from typing import NamedTuple

from tvm import relax, tirx

from ..cpu.cpu import LINE_BYTES, Cpu
from ..cpu.microkernels.levels import BY_BITS, LONGEST_RUN, Levels
from ..cpu.tiles import Tile
from ..graph.patterns import Graph
from ..graph.relax_graph import named
from ..loops.code import Code, Tensor
from ..loops.formulas import Evaluation, Formulas
from ..loops.lanes import across_lanes, like
from ..loops.rounding import Rounded, round_runs
from ..loops.tiles import STREAM_AHEAD_BYTES, Ahead, multiply
from ..shapes.sizes import Extent
from .blocked import Panel
from .context import Context
from .dense import Dense
from .few_bits import WORD_BYTES, as_float
from .knob import Knob, Settings, fixed
from .unpacking import few_bits_in, formula

_ZERO = "droplet.bytes_with_zero"  # an annotation of its sums, with the weights' shared zero point
_WIDEST_VECTOR = 16


class _Bytes(NamedTuple):
    rounded: Rounded
    #: For each run, what the weights' zero points take off its products: see `_offsets`.
    offsets: Tensor


class ByteUnpacking(Dense):
    is_rounded = True
    microkernel: Levels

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
        self._zeros = next(iter(zeros), None)
        self._shared_zero = int(self.anchor.block.annotations[_ZERO])
        _, words, places = self.steps
        self.microkernel = BY_BITS[8 * WORD_BYTES // places]
        self._run = math.gcd(words * places, LONGEST_RUN)  # its terms
        self._runs, self._places = self.depth // self._run, places
        self._runs_in_block = words * places // self._run

    @property
    def packed_depth(self) -> int:
        return self.depth // self._places

    def make_knobs(self) -> list[Knob]:
        own = {knob.name: knob for knob in (fixed("copy", False), fixed("unroll", 1))}
        own |= {knob.name: knob for knob in self.fetching_knobs(is_far=True)}
        return [own.get(knob.name, knob) for knob in super().make_knobs()]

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
            code,
            lambda run, term: floats[code.vector(run * self._run + term)],
            self._runs,
            self._run // code.lanes,
            operand.rounded,
            place * self._runs,
            lambda run, term: (place, run * self._run + term),
            keeps_signs=False,
        )
        self._offsets(code, operand, place)

    def _offsets(self, code: Code, operand: _Bytes, place: tirx.Expr) -> None:
        """The sum of each run's bytes, times minus the shared zero point or else its step."""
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
                self._fetch(code, strip, tile.vectors, run, is_read_once=settings["stream"])
            sums = self._sums_of_run(code, operand, first_row, strip, tile, run)
            for vector in range(tile.vectors):
                block = strip + vector, run // self._runs_in_block, code.vector(0)
                scale = code.let(as_float(self._scales[block]))
                for row in range(tile.rows):
                    at = row, code.vector(vector * lanes)
                    value = self._as_floats(
                        code, sums[at], operand, (first_row + row) * self._runs + run, block
                    )
                    code.store(totals, at, value * scale + totals[at])
        return totals

    def _as_floats(
        self,
        code: Code,
        sums: tirx.Expr,
        operand: _Bytes,
        run: tirx.Expr,
        block: tuple[tirx.Expr, ...],
    ) -> tirx.Expr:
        """A run's sums, with all but the weights' scale."""
        offset, step = (code.spread(x[run]) for x in (operand.offsets, operand.rounded.steps))
        whole, floats = self.microkernel.finish(sums, code.features), f"float32x{code.lanes}"
        if self._zeros is not None:
            return whole.astype(floats) * step - self._zeros[block].astype(floats) * offset
        return (whole if self._starts_from_offsets(code) else whole + offset).astype(floats) * step

    def _starts_from_offsets(self, code: Code) -> bool:
        """That takes a shared zero point off at no cost."""
        return self._zeros is None and self.microkernel.sums_in_words(code.lanes, code.features)

    def _fetch(
        self, code: Code, strip: tirx.Expr, vectors: int, run: tirx.Expr, *, is_read_once: bool
    ) -> None:
        """A run's share of the weights and the scales that follow the tile's own."""
        for tensor in self.weights, self._scales:
            in_strip = math.prod(map(int, tensor.shape[1:]))
            share = vectors * in_strip // self._runs
            ahead = vectors * in_strip
            if vectors == 1 and tensor is self.weights:  # it reads them in their order
                ahead = STREAM_AHEAD_BYTES // tensor.dtype.itemsize
            for offset in range(0, share, LINE_BYTES // tensor.dtype.itemsize):
                place = strip * in_strip + ahead + run * share + offset
                code.prefetch(tensor, place, is_read_once=is_read_once)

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
        in_block = self._runs_in_block

        def inputs(row: int, steps: list[tirx.Expr]) -> tirx.Expr:
            term = run * self._run + (steps[0] * halves + steps[1]) * WORD_BYTES
            return operand.rounded.integers[first_row + row, code.vector(term, WORD_BYTES)]

        def levels(vector: int, steps: list[tirx.Expr]) -> tirx.Expr:
            word = run % in_block * words + steps[0]
            packed = self.weights[strip + vector, run // in_block, word, code.vector(0)]
            return self.microkernel.unpack(packed, steps[1])

        def offset(row: int) -> tirx.Expr:
            return operand.offsets[(first_row + row) * self._runs + run]

        start = offset if self._starts_from_offsets(code) else None
        shape = tile, [words, halves], words * halves
        return multiply(code, self.microkernel, *shape, inputs, levels, start=start)
