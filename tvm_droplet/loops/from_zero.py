"""Count a kernel's loops from zero, where TVM would get that wrong.

When it moves the start of a loop, it does not update the bounds of the loops inside that also have
one. So ``for i in range(1, n): for j in range(i, n)`` would start j too early.
"""

import tvm
import tvm_ffi
from tvm import tirx

from .loop_nest import nodes_of, uses


def all_from_zero(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and _has_dependent_starts(func):
            mod[name] = func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _from_zero)))
    return mod


def counting_up(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM parses ``range(n, 0, -1)``, and cannot compile it."""
    if not any(map(_counts_down, nodes_of(func.body, tirx.For))):
        return func
    rule = tirx.For, lambda loop: _from_zero(loop) if _counts_down(loop) else loop
    return func.with_body(tvm_ffi.structural_map(func.body, rule))


def _counts_down(loop: tirx.For) -> bool:
    return getattr(loop.step, "value", 1) < 0


def _has_dependent_starts(func: tirx.PrimFunc) -> bool:
    moved = [loop for loop in nodes_of(func.body, tirx.For) if not _is_from_zero(loop)]
    return any(uses([loop.min, loop.extent], outer.loop_var) for loop in moved for outer in moved)


def _is_from_zero(loop: tirx.For) -> bool:
    return getattr(loop.min, "value", None) == 0 and loop.step is None


def _from_zero(loop: tirx.For) -> tirx.For:
    if _is_from_zero(loop):
        return loop
    var, step = loop.loop_var, 1 if loop.step is None else loop.step
    sign = -1 if _counts_down(loop) else 1
    value, count = loop.min + var * step, (sign * (loop.extent + step) - 1) // (sign * step)
    body = tvm_ffi.structural_map(loop.body, (tvm.ir.Var, lambda x: value if x.same_as(var) else x))
    zero = tirx.const(0, str(var.ty))
    return tirx.For(var, zero, count, loop.kind, body, loop.thread_binding, loop.annotations)
