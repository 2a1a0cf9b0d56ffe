"""A convolution, the direct way: a dense layer whose rows are windows of an image."""

from functools import partial

import numpy as np
from tvm import relax, te, tirx

from ..cpu.microkernels import Microkernel
from ..graph.algebra import axes_of
from ..graph.convolutions import to_channels_last
from ..graph.patterns import Graph
from ..loops.formulas import Formulas
from .assembly import padded
from .blocked import product_role
from .context import Context
from .dense import Dense
from .operands import Floats, Operands
from .sliding import Sliding

_MOST_PLANES = 4  # an image with so few channels is read as the user has laid it out


class Convolution(Dense):
    """The loops of `Dense` find each input by the formula, so they serve as they are."""

    @classmethod
    def match(cls, graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
        if not (sliding := Sliding.of_convolution(call)) or sliding.groups != 1:
            return None
        if not (operands := Operands.of(graph, call, context)) or not operands.suit_vectors:
            return None
        name = f"conv{sliding.rank}d"
        if isinstance(operands, Floats) and (planar := _planar(graph, operands)) is not None:
            image = padded(graph, planar, *sliding.border(first_axis=2), 0.0, context.cpu)
            weights = np.moveaxis(operands.weights, -2, 0)
            return operands.call(partial(formula, sliding, True), name, image, weights)
        return operands.product(partial(formula, sliding, False), name, sliding)

    @classmethod
    def owns(cls, formulas: Formulas) -> bool:
        return cls.role in formulas.roles and len(formulas.roles[cls.role].reduced) > 1


def formula(
    sliding: Sliding,
    is_planar: bool,
    microkernel: Microkernel,
    filters: int,
    x: te.Tensor,
    weights: te.Tensor,
) -> te.Tensor:
    """A planar image has its channels first, and its weights too."""
    window, channel = sliding.axes(), te.reduce_axis((0, x.shape[1 if is_planar else -1]), "k")
    steps = [channel, *window] if is_planar else [*window, channel]

    def element(*at: tirx.Var) -> tirx.Expr:
        n, *place, f = at
        pixel = sliding.pixel(place, window)
        value = x(n, channel, *pixel) if is_planar else x(n, *pixel, channel)
        return te.sum(microkernel.term(value, weights, steps, f), steps)

    shape = [*sliding.shape[:-1], filters]
    return te.compute(shape, element, **product_role(Convolution.role, microkernel))


def _planar(graph: Graph, operands: Floats) -> relax.Expr | None:
    """The image with its channels first, if it has few, and is only transposed for this layer."""
    moved = graph.producer(operands.x, "permute_dims")
    if not moved or operands.weights.shape[-2] > _MOST_PLANES:
        return None
    return moved.args[0] if axes_of(moved) == to_channels_last(moved.ty.ndim) else None
