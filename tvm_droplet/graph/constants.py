"""Rewrites of a Relax module's constants, before and after its layout changes."""

from collections.abc import Collection

import numpy as np
import tvm
from tvm import relax, tirx

from .patterns import Graph
from .relax_graph import operator_of

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum")


def align_operands(_: Graph, call: relax.Call, *, ranks: Collection[int]) -> relax.Expr | None:
    """Give the constants of arithmetic the form in which ``ConvertLayout`` carries them along.

    It crashes on a bare number, and transposes an image back for a constant of lower rank. `ranks`
    are those of the graph's images.
    """
    if operator_of(call) not in _ARITHMETIC or not isinstance(call.ty, relax.TensorType):
        return None
    return relax.Call(call.op, [_aligned(x, call.ty, ranks) for x in call.args], call.attrs)


def rearrange_weights(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Rearrange and index constants in NumPy. ``FoldConstant`` compiles a kernel for each."""
    if operator_of(call) not in ("permute_dims", "reshape", "expand_dims", "take"):
        return None
    source = call.args[0]
    source = graph.builder.lookup_binding(source) if isinstance(source, relax.Var) else source
    if not isinstance(source, tvm.ir.GenericConst):
        return None
    if operator_of(call) == "take":
        places, axis = call.args[1], call.attrs.axis
        if not isinstance(places, tvm.ir.GenericConst) or call.attrs.mode != "clip":
            return None
        return constant(np.take(source.value.numpy(), places.value.numpy(), axis, mode="clip"))
    array = source.value.numpy()
    if operator_of(call) != "permute_dims":
        return constant(array.reshape([int(size) for size in call.ty.shape]))
    axes = call.attrs.axes
    return constant(array.transpose(None if axes is None else [int(axis) for axis in axes]))


def _aligned(operand: relax.Expr, result: relax.TensorType, ranks: Collection[int]) -> relax.Expr:
    if isinstance(operand, tirx.FloatImm | tirx.IntImm):
        return relax.const(operand.value, str(result.dtype))
    if not isinstance(operand, tvm.ir.GenericConst) or result.ndim not in ranks:
        return operand
    # Three axes are mostly a transformer's, and a vector is then its bias, which stays one.
    least = 2 if result.ndim == 3 else 1
    if least <= operand.ty.ndim < result.ndim:
        return constant(np.array(operand.value.numpy(), ndmin=result.ndim))
    return operand


def constant(array: np.ndarray) -> relax.Expr:
    return relax.const(np.asarray(array, order="C"), array.dtype.name)
