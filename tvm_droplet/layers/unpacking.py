"""A matmul whose weights alone are quantised. They are unpacked to floats in registers."""

from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax, te, tirx

from ..cpu.packing import in_strips
from ..graph.patterns import Graph, array_of, sizes_of, whole_numbers
from ..graph.relax_graph import named, operator_of
from ..loops.code import Code
from ..loops.formulas import Evaluation, Formulas, role
from .context import Context
from .dense import Dense
from .knob import Knob, fixed

_WORD = 32  # bits


class _Quantised(NamedTuple):
    """Weights as the front end has them: (levels - zeros) * scales, in blocks along the sum."""

    source: relax.Expr
    levels: np.ndarray  # by block, step and column
    zeros: np.ndarray  # by block and column
    scales: np.ndarray

    @property
    def bits(self) -> int:
        return 4 if self.levels.max() < 16 else 8


class Unpacking(Dense):
    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if operator_of(call) != "matmul" or not (sizes_of(call) and sizes_of(call.args[0])):
            return None
        if not (weights := _quantised(graph, call.args[1])):
            return None
        source, levels, zeros, scales = weights

        def packed(form: str, table: np.ndarray) -> relax.Expr:
            return context.packed(source, form, partial(in_strips, table, context.lanes))

        words = context.packed(source, "words", partial(_in_words, weights, context.lanes))
        tables = [words, packed("scales", scales)]
        # Mostly one zero point serves all, or each is a whole number.
        if (zeros != zeros.flat[0]).any():
            as_bytes = zeros.astype("uint8")
            tables.append(packed("zeros", as_bytes if (as_bytes == zeros).all() else zeros))
        kernel = partial(formula, levels.shape[-1], weights.bits, float(zeros.flat[0]))
        return graph.call_te(kernel, call.args[0], *tables, **named("unpacking_matmul"))

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        """Its weights are made in the kernel."""
        return cls.role in formulas.roles and formulas.roles[cls.role].factors[1] in formulas.nests

    def make_knobs(self) -> list[Knob]:
        """The places in a word are written out, so that each shift is a constant."""
        own = {name: fixed(name, False) for name in ("prefetch", "stream")}
        own["unroll"] = fixed("unroll", self.steps[-1])
        return [own.get(knob.name, knob) for knob in super().make_knobs()]

    def weight_vector(self, code: Code, strip: tirx.Expr, steps: list[tirx.Expr]) -> tirx.Expr:
        unpacked = code.scratch((self.lanes,))
        for lane in code.in_tile(self.lanes):
            value = Evaluation(self.formulas).value(self.weights, (strip, *steps, lane))
            code.store(unpacked, [lane], value)
        return unpacked[code.vector(0)]


def formula(
    columns: int,
    bits: int,
    shared_zero: float,
    x: te.Tensor,
    words: te.Tensor,
    scales: te.Tensor,
    zeros: te.Tensor | None = None,
) -> te.Tensor:
    strips, blocks, count, lanes = whole_numbers(words.shape)
    places = _WORD // bits

    def weight(
        strip: tirx.Var, block: tirx.Var, word: tirx.Var, place: tirx.Var, lane: tirx.Var
    ) -> tirx.Expr:
        level = (words(strip, block, word, lane) >> (bits * place).astype("int32")) & (2**bits - 1)
        zero = tirx.const(shared_zero) if zeros is None else zeros(strip, block, lane)
        scale = scales(strip, block, lane)
        return level.astype("float32") * scale + zero.astype("float32") * (0.0 - scale)

    weights = te.compute((strips, blocks, count, places, lanes), weight, name="unpacked")
    extents = zip((blocks, count, places), "bwp", strict=True)
    steps = [te.reduce_axis((0, extent), name) for extent, name in extents]
    k = (steps[0] * count + steps[1]) * places + steps[2]

    def element(*i: tirx.Var) -> tirx.Expr:
        return te.sum(x(*i[:-1], k) * weights(i[-1] // lanes, *steps, i[-1] % lanes), steps)

    return te.compute([*x.shape[:-1], columns], element, **role(Unpacking.role))


def _quantised(graph: Graph, value: relax.Expr) -> _Quantised | None:
    flat = graph.producer(value, "reshape", readers=np.inf)
    scaled = flat and graph.producer(flat.args[0], "multiply")
    centred = scaled and graph.producer(scaled.args[0], "subtract")
    widened = centred and graph.producer(centred.args[0], "astype")
    if not (flat and scaled and centred and widened) or flat.ty.ndim != 2:
        return None
    source, scales, zeros = widened.args[0], array_of(scaled.args[1]), array_of(centred.args[1])
    levels = array_of(source, "uint8")
    if levels is None or scales is None or zeros is None or levels.ndim != 3:
        return None
    blocks, size, columns = levels.shape
    if not scales.shape == zeros.shape == (blocks, 1, columns) or int(flat.ty.shape[1]) != columns:
        return None
    weights = _Quantised(source, levels, zeros[:, 0], scales[:, 0])
    return None if size % (_WORD // weights.bits) else weights


def _in_words(weights: _Quantised, lanes: int) -> np.ndarray:
    (blocks, _, columns), bits = weights.levels.shape, weights.bits
    parts = weights.levels.reshape(blocks, -1, _WORD // bits, columns)
    words = np.zeros(parts[:, :, 0].shape, "uint32")
    for place in range(_WORD // bits):
        words |= parts[:, :, place].astype("uint32") << (bits * place)
    return in_strips(words.view("int32"), lanes)
