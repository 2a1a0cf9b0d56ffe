"""Weights of 4 or 8 bits, with a scale for each block of a column: their one packing.

A matmul in floats, one in bytes and the lookup of an embedding all read it, so tied weights are
stored once.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax, te, tirx

from ..cpu import microkernels
from ..cpu.packing import in_strips
from ..graph.marks import LOOKS_UP_COLUMNS, TAKES_BYTES
from ..graph.patterns import Graph, array_of, whole_numbers
from ..graph.relax_graph import OPAQUE, named
from .context import Context

WORD_BYTES = 4


class Packing(NamedTuple):
    """The tensors are words by strip, block, word and lane, and then the blocks' scales and zeros.

    A word's bytes have four neighbouring steps of the sum. With 4 bits, their upper halves have the
    next four, so that one mask gives either.
    """

    bits: int
    shared_zero: float  # if there is no tensor of zeros

    @property
    def places(self) -> int:
        """In a word."""
        return WORD_BYTES * 8 // self.bits

    def weight(self, tensors: Sequence[te.Tensor], *at: tirx.Expr) -> tirx.Expr:
        (words, scales, *zeros), (strip, block, word, place, lane) = tensors, at
        shift = (8 * (place % WORD_BYTES) + self.bits * (place // WORD_BYTES)).astype("int32")
        level = (words(strip, block, word, lane) >> shift) & (2**self.bits - 1)
        zero = zeros[0](strip, block, lane) if zeros else tirx.const(self.shared_zero)
        scale = as_float(scales(strip, block, lane))
        return level.astype("float32") * scale + zero.astype("float32") * (0.0 - scale)


class FewBits(NamedTuple):
    """As the front end has them: (levels - zeros) * scales, in blocks along the sum."""

    source: relax.Expr
    levels: np.ndarray  # by block, step and column
    zeros: np.ndarray  # by block and column
    scales: np.ndarray
    packing: Packing
    takes_bytes: bool

    @staticmethod
    def of(graph: Graph, value: relax.Expr) -> "FewBits | None":
        mark = graph.producer(value, "call_tir", readers=np.inf)
        takes_bytes = mark is not None and graph.is_marked(mark, TAKES_BYTES)
        value = mark.args[1][0] if mark and takes_bytes else value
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
        packing = Packing(4 if levels.max() < 16 else 8, float(zeros.flat[0]))
        if not scales.shape == zeros.shape == (blocks, 1, columns) or size % packing.places:
            return None
        if int(flat.ty.shape[1]) != columns:
            return None
        return FewBits(source, levels, zeros[:, 0], scales[:, 0], packing, takes_bytes)

    def packed(self, context: Context) -> list[relax.Expr]:
        def table(form: str, values: np.ndarray) -> relax.Expr:
            return context.packed(self.source, form, partial(in_strips, values, context.lanes))

        words = context.packed(self.source, "words", partial(self._in_words, context.lanes))
        tensors = [words, table("scales", _narrowest(self.scales, context))]
        # Mostly one zero point serves all, or each is a whole number.
        if (self.zeros != self.packing.shared_zero).any():
            as_bytes = self.zeros.astype("uint8")
            tensors.append(
                table("zeros", as_bytes if (as_bytes == self.zeros).all() else self.zeros)
            )
        return tensors

    def _in_words(self, lanes: int) -> np.ndarray:
        blocks, _, columns = self.levels.shape
        parts = self.levels.reshape(blocks, -1, 8 // self.packing.bits, WORD_BYTES, columns)
        octets = parts[:, :, 0] if self.packing.bits == 8 else parts[:, :, 0] | parts[:, :, 1] << 4
        words = np.stack([octets[:, :, byte] for byte in range(WORD_BYTES)], axis=-1)
        return in_strips(words.view("<i4")[..., 0], lanes)


def as_float(scale: tirx.Expr) -> tirx.Expr:
    """One scale or a vector of them, from its type in the packing."""
    microkernel = microkernels.for_stored_floats(str(scale.ty).partition("x")[0])
    assert microkernel is not None
    return microkernel.restored(scale)


def match_lookup(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    if not graph.is_marked(call, LOOKS_UP_COLUMNS):
        return None
    if not (table := FewBits.of(graph, call.args[1][0])):
        return None
    (_, size, columns), packing = table.levels.shape, table.packing

    def lookup(at: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            column, step = at(*i[:-1]).astype("int64"), i[-1] % size
            # An index beyond the table must not land in the last strip's spare room.
            column = tirx.Select(column < columns, column, tirx.const(-1, "int64"))
            inside = step // packing.places, step % packing.places
            strip, lane = column // context.lanes, column % context.lanes
            return packing.weight(tensors, strip, i[-1] // size, *inside, lane)

        return te.compute([*at.shape, whole_numbers(call.ty.shape)[-1]], element, name="take")

    return graph.call_te(lookup, call.args[1][1], *table.packed(context), **named("take", OPAQUE))


def _narrowest(scales: np.ndarray, context: Context) -> np.ndarray:
    """In 16 bits, if they lose nothing by that. In 32 they are a fifth of all that is read."""
    exact = (x for x in microkernels.for_floats(context.cpu) if x.holds(scales))
    return min(exact, key=lambda x: np.dtype(x.right).itemsize).stored(scales)
