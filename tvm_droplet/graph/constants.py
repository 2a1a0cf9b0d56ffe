"""Rewrites of a Relax module's constants, before and after its layout changes."""

import numpy as np
import tvm
from tvm import relax, tirx

from .patterns import Graph
from .relax_graph import operator_of

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum")
_IMAGE_RANK = 4


def align_operands(_: Graph, call: relax.Call) -> relax.Expr | None:
    """Give the constants of arithmetic the form in which ``ConvertLayout`` carries them along.

    It crashes on a bare number, and transposes an image back for a constant of lower rank.
    """
    if operator_of(call) not in _ARITHMETIC or not isinstance(call.ty, relax.TensorType):
        return None
    return relax.Call(call.op, [_aligned(operand, call.ty) for operand in call.args], call.attrs)


def rearrange_weights(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Transpose and reshape constants in NumPy. ``FoldConstant`` compiles a kernel for each."""
    if operator_of(call) not in ("permute_dims", "reshape", "expand_dims"):
        return None
    source = call.args[0]
    source = graph.builder.lookup_binding(source) if isinstance(source, relax.Var) else source
    if not isinstance(source, tvm.ir.GenericConst):
        return None
    array = source.value.numpy()
    if operator_of(call) != "permute_dims":
        return constant(array.reshape([int(size) for size in call.ty.shape]))
    axes = call.attrs.axes
    return constant(array.transpose(None if axes is None else [int(axis) for axis in axes]))


def _aligned(operand: relax.Expr, result: relax.TensorType) -> relax.Expr:
    if isinstance(operand, tirx.FloatImm | tirx.IntImm):
        return relax.const(operand.value, str(result.dtype))
    if (
        isinstance(operand, tvm.ir.GenericConst)
        and 0 < operand.ty.ndim < result.ndim == _IMAGE_RANK
    ):
        return constant(np.array(operand.value.numpy(), ndmin=_IMAGE_RANK))
    return operand


def constant(array: np.ndarray) -> relax.Expr:
    return relax.const(np.asarray(array, order="C"), array.dtype.name)
