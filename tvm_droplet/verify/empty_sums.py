"""Give a reduction over no values its starting value.

TVM stores that value in the loop's first step. Without a step, as for a box without width or a size
of 0, the result would be what the memory held, perhaps from an earlier call.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlockRealize

from ..loops.loop_nest import nodes_of, uses


def with_empty_sums(mod: tvm.IRModule) -> tvm.IRModule:
    """After scheduling. A kernel that has moved a start out of its loops needs nothing."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            body = tvm_ffi.structural_map(func.body, (tirx.For, _started_if_empty))
            mod[name] = func.with_body(body)
    return mod


def _started_if_empty(loop: tirx.For) -> tirx.Stmt:
    if isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 0:
        return loop
    blocks = nodes_of(loop.body, SBlockRealize)
    if len(blocks) != 1 or blocks[0].block.init is None:
        return loop
    (sum_,) = blocks
    axes = zip(sum_.block.iter_vars, sum_.iter_values, strict=True)
    place = {axis.var: value for axis, value in axes if axis.iter_type == axis.DataPar}
    steps = [inner.loop_var for inner in nodes_of(loop, tirx.For)]
    if any(uses([*place.values(), sum_.predicate], step) for step in steps):
        return loop  # it runs over results, and not only over the terms of one
    start = tvm_ffi.structural_map(sum_.block.init, (tvm.ir.Var, lambda var: place.get(var, var)))
    is_empty = tirx.all(loop.extent <= 0, sum_.predicate)
    return tirx.SeqStmt([tirx.IfThenElse(is_empty, start, None), loop])
