"""A convolution that keeps its channels apart."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import relax, te
from tvm.relax import op

from ..graph.constants import constant
from ..graph.patterns import Graph, array_of
from ..graph.relax_graph import named
from ..loops.formulas import Formulas
from .assembly import padded
from .context import Context
from .grouped import Grouped
from .operands import Bytes, Floats, Operands
from .sliding import Sliding
from .window import WIDEST_WINDOW, Window, over_window

_EXACT_TERMS = 2**24 // 255**2  # so many products of bytes add up exactly in float32


class Depthwise(Window):
    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        sliding = Sliding.of_convolution(call)
        if not sliding or sliding.rank != 2 or sliding.window[1] > WIDEST_WINDOW:
            return None
        if sliding.groups != int(call.args[0].ty.shape[-1]):
            return None
        operands, copies = Operands.of(graph, call, context), sliding.shape[-1] // sliding.groups
        if copies > 1:  # several filters for each channel, but too few for vectors of their own
            if (
                not isinstance(operands, Floats)
                or sliding.groups == 1
                or Grouped.suits(copies, context)
            ):
                return None
            operands = replace(operands, x=graph.emit(op.repeat(operands.x, copies, 3)))
        if isinstance(operands, Floats) and operands.suit_vectors:
            return _call(operands, sliding, operands.padded(sliding), "depthwise")
        if isinstance(operands, Bytes) and math.prod(sliding.window) <= _EXACT_TERMS:
            return _of_bytes(operands, sliding)
        return None

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and bool(formulas.roles[cls.role].factors)


def formula(sliding: Sliding, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
    return over_window(sliding, x, te.sum, lambda value, at: value.astype("float32") * weights(*at))


def _call(operands: Operands, sliding: Sliding, image: relax.Expr, name: str) -> relax.Expr:
    def pack() -> np.ndarray:
        return operands.weights[:, :, 0].astype("float32")

    packed = operands.context.packed(operands.source, "depthwise", pack)
    return operands.graph.call_te(partial(formula, sliding), image, packed, **named(name))


def _of_bytes(operands: Bytes, sliding: Sliding) -> relax.Expr:
    """No instruction adds neighbouring pixels, so its sums are floats, which stay whole."""
    graph = operands.graph
    zero = np.zeros(1, "int32") if operands.zero is None else array_of(operands.zero, "int32")
    if zero is not None and zero.size == 1:
        image, fill = operands.stored, zero.item()
    else:
        image, fill = graph.emit(op.astype(operands.x, "int16")), 0
    image = padded(graph, image, *sliding.border(), fill, operands.context.cpu)
    sums = _call(operands, sliding, image, "integer_depthwise")
    if fill:
        excess = fill * operands.weights.sum(axis=(0, 1, 2))
        sums = op.subtract(sums, constant(excess.astype("float32")))
    return op.astype(sums, "int32")
