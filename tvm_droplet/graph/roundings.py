"""Rules that keep a graph's arithmetic as the model has written it."""

from collections.abc import Container

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from .constants import constant
from .patterns import Graph, Rule
from .relax_graph import operator_of

_FLOATS = "float16", "float32", "float64"


def unless_observed(observed: Container[relax.Call], rule: Rule) -> Rule:
    """For a rule that changes how a result is rounded."""
    return lambda graph, call: None if graph.original in observed else rule(graph, call)


def round_products(
    observed: Container[relax.Call], graph: Graph, call: relax.Call
) -> relax.Expr | None:
    """LLVM and nvcc fuse a product with the sum after it, and then round only once.

    They fuse a second factor instead, a 1 that is read from memory.
    """
    if graph.original not in observed or operator_of(call) != "multiply" or not _is_float(call):
        return None
    one = constant(np.ones(1, str(call.ty.dtype)))
    return _with_rank(op.multiply(graph.emit(call), one), call)


def hide_zeros(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """TVM compiles a lone number in, makes 0 of ``x * 0`` and ``0 / x``, and refuses ``x / 0``."""
    if operator_of(call) not in ("multiply", "divide") or not _is_float(call):
        return None
    if not any(map(_is_lone_zero, call.args)):
        return None
    operands = [constant(x.value.numpy().reshape(1)) if _is_lone_zero(x) else x for x in call.args]
    return _with_rank(relax.Call(call.op, operands, call.attrs), call)


def _is_lone_zero(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst) and value.ty.ndim == 0 and not value.value.numpy()


def _is_float(call: relax.Call) -> bool:
    return isinstance(call.ty, relax.TensorType) and str(call.ty.dtype) in _FLOATS


def _with_rank(value: relax.Expr, like: relax.Call) -> relax.Expr:
    return op.reshape(value, []) if like.ty.ndim == 0 else value
