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


def _has_dependent_starts(func: tirx.PrimFunc) -> bool:
    moved = [loop for loop in nodes_of(func.body, tirx.For) if not _is_from_zero(loop)]
    return any(uses([loop.min, loop.extent], outer.loop_var) for loop in moved for outer in moved)


def _is_from_zero(loop: tirx.For) -> bool:
    return getattr(loop.min, "value", None) == 0 and loop.step is None


def _from_zero(loop: tirx.For) -> tirx.For:
    if _is_from_zero(loop):
        return loop
    var, step = loop.loop_var, 1 if loop.step is None else loop.step
    value, count = loop.min + var * step, (loop.extent + step - 1) // step
    body = tvm_ffi.structural_map(loop.body, (tvm.ir.Var, lambda x: value if x.same_as(var) else x))
    zero = tirx.const(0, str(var.ty))
    return tirx.For(var, zero, count, loop.kind, body, loop.thread_binding, loop.annotations)
