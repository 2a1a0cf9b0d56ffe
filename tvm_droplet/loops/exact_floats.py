"""Keep TVM's simplifier from treating floats as real numbers.

It makes 0 of ``x - x`` and ``x * 0``, ``x`` of ``(x + y) - y``, and ``b <= a`` of ``not a < b``.
All of these are wrong for NaN, and most for infinities. So such operands are wrapped in operations
that change nothing, that TVM cannot see through, and that LLVM removes. This comes after
scheduling, since it is inlining that brings the parts of such an expression together.
"""

import tvm
import tvm_ffi
from tvm import tirx

from .loop_nest import nodes_of

COMPARISONS = tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE


def all_with_exact_floats(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[name] = with_exact_floats(func)
    return mod


def with_exact_floats(func: tirx.PrimFunc) -> tirx.PrimFunc:
    rules = [(tirx.Sub, _difference), ((tirx.Mul, tirx.Div), _product), (COMPARISONS, _comparison)]
    return func.with_body(tvm_ffi.structural_map(func.body, rules))


def is_float_value(value: tirx.Expr) -> bool:
    """Of the types that CPUs compute in, alone or in a vector."""
    return str(value.ty).partition("x")[0] in ("float16", "float32", "float64")


def _difference(node: tirx.Sub) -> tirx.Expr:
    if is_float_value(node) and _may_cancel(node.a, node.b):
        return tirx.Sub(node.a, _opaque(node.b))
    return node


def _product(node: tirx.Mul | tirx.Div) -> tirx.Expr:
    if not is_float_value(node):
        return node
    return type(node)(*(_opaque(x) if _is_zero(x) else x for x in (node.a, node.b)))


def _comparison(node: tirx.Expr) -> tirx.Expr:
    if not is_float_value(node.a):
        return node
    if not isinstance(node, tirx.EQ | tirx.NE):
        return _opaque_truth(node)
    is_equal = _opaque_truth(tirx.EQ(node.a, _opaque(node.b)))
    # TVM's own ``!=`` is false for a NaN.
    return is_equal if isinstance(node, tirx.EQ) else tirx.Not(is_equal)


def _may_cancel(a: tirx.Expr, b: tirx.Expr) -> bool:
    """Whether they have a tensor, a name or a number in common."""

    def leaves(value: tirx.Expr) -> set[object]:
        loads = nodes_of(value, tvm.ir.TensorLoad)
        names = filter(is_float_value, nodes_of(value, tvm.ir.Var))
        numbers = nodes_of(value, tirx.FloatImm)
        return {*(load.source for load in loads), *names, *(number.value for number in numbers)}

    return not leaves(a).isdisjoint(leaves(b))


def _is_zero(value: tirx.Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and value.value == 0


def _opaque(value: tirx.Expr) -> tirx.Expr:
    dtype = str(value.ty)
    return tirx.reinterpret(dtype, tirx.reinterpret(dtype.replace("float", "uint"), value))


def _opaque_truth(value: tirx.Expr) -> tirx.Expr:
    return tirx.bitwise_or(value, tirx.const(False, "bool"))
