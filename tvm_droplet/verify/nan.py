"""Let NaN pass limits, maxima and minima, and let an infinity be the extreme of its row.

This comes after scheduling, so that the kernels which records are stored for stay the same, and
since TVM splits only the reductions that it knows into partial results.
"""

import math
from collections.abc import Container

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlockRealize

from ..loops.loop_nest import nodes_of, uses

_EXTREMES = tirx.Max, tirx.Min


def keeping_nan(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            body = tvm_ffi.structural_map(func.body, (_EXTREMES, _limit_first))
            mod[name] = func.with_body(_with_true_extremes(body))
    return mod


def _limit_first(node: tirx.Max | tirx.Min) -> tirx.Expr:
    """TVM's ``max(a, b)`` is ``a > b ? a : b``, so with the limit first it keeps a NaN for free."""
    return type(node)(node.b, node.a) if isinstance(node.b, tirx.FloatImm) else node


def _with_true_extremes(body: tirx.Stmt) -> tirx.Stmt:
    """TVM starts from the last finite number, and after a NaN starts again from the next value."""
    steps = filter(_is_step_of_extreme, nodes_of(body, tirx.BufferStore))
    kinds = {step.buffer: type(step.value) for step in steps}
    if not kinds or _reduces_across_threads(body) or _is_softmax(body, kinds):
        return body

    def mended(store: tirx.BufferStore) -> tirx.BufferStore:
        if store.buffer not in kinds:
            return store
        dtype, is_max = str(store.buffer.dtype), kinds[store.buffer] is tirx.Max
        start = tirx.min_value(dtype) if is_max else tirx.max_value(dtype)
        if _is_step_of_extreme(store):
            value = _extreme_or_nan(store.value)
        elif tvm_ffi.structural_equal(store.value, start):
            value = tirx.const(-math.inf if is_max else math.inf, dtype)
        else:
            return store
        return tirx.BufferStore(store.buffer, value, store.indices)

    return tvm_ffi.structural_map(body, (tirx.BufferStore, mended))


def _is_step_of_extreme(store: tirx.BufferStore) -> bool:
    """Whether it is ``x[i] = max(x[i], y)`` or the like, on single floats."""
    value = store.value
    if not isinstance(value, _EXTREMES) or "float" not in str(value.ty) or not value.ty.is_scalar():
        return False
    return _is_running(store)


def _is_running(store: tirx.BufferStore) -> bool:
    """Whether the first operand of its value is what it overwrites."""
    value = store.value
    return (
        isinstance(value.a, tvm.ir.TensorLoad)
        and value.a.source.same_as(store.buffer)
        and tvm_ffi.structural_equal(value.a.indices, store.indices)
    )


def _is_softmax(body: tirx.Stmt, extremes: Container[tirx.Buffer]) -> bool:
    """Whether it takes an extreme off some values, and sums. That sum keeps a NaN at no cost."""
    taken_off = nodes_of([node.b for node in nodes_of(body, tirx.Sub)], tvm.ir.TensorLoad)
    return any(load.source in extremes for load in taken_off) and any(
        isinstance(store.value, tirx.Add) and store.value.ty.is_scalar() and _is_running(store)
        for store in nodes_of(body, tirx.BufferStore)
    )


def _extreme_or_nan(node: tirx.Max | tirx.Min) -> tirx.Expr:
    """The plain choice takes a NaN that comes next, so only one that came before needs a test."""
    dtype, beats = str(node.ty), tirx.GT if isinstance(node, tirx.Max) else tirx.LT
    so_far, value = node.a, tvm.ir.Var("value", dtype)
    is_number = tirx.GE(so_far, tirx.const(-math.inf, dtype))  # TVM does not vectorise isnan
    better = tirx.Select(beats(so_far, value), so_far, value)
    return tirx.Let(value, node.b, tirx.Select(is_number, better, so_far))


def _reduces_across_threads(body: tirx.Stmt) -> bool:
    """TVM has to recognise such a reduction later. A GPU's own maximum passes over every NaN."""
    threads = [x.loop_var for x in nodes_of(body, tirx.For) if x.thread_binding is not None]
    return any(
        axis.iter_type == axis.CommReduce and uses(value, thread)
        for block in nodes_of(body, SBlockRealize)
        for axis, value in zip(block.block.iter_vars, block.iter_values, strict=True)
        for thread in threads
    )
