"""Whole vectors in a loop whose length varies."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlockRealize

from .loop_nest import uses


def with_scalar_tails(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM takes every vector apart if a split's condition may cut one. Only the last needs that."""

    def versions(loop: tirx.For) -> tirx.Stmt:
        block, lane = loop.body, loop.loop_var
        if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(block, SBlockRealize):
            return loop
        if not uses(block.predicate, lane):
            return loop
        last = tvm.ir.Var, lambda var: loop.extent - 1 if var.same_as(lane) else var
        whole = SBlockRealize(block.iter_values, True, block.block)
        serial = tirx.For(lane, loop.min, loop.extent, tirx.ForKind.SERIAL, block)
        own = [lane, *(axis.var for axis in block.block.iter_vars)]
        copies = {var: tvm.ir.Var(var.name, var.ty) for var in own}
        return tirx.IfThenElse(
            tvm_ffi.structural_map(block.predicate, last),
            tirx.For(lane, loop.min, loop.extent, loop.kind, whole),
            tvm_ffi.structural_map(serial, (tvm.ir.Var, lambda var: copies.get(var, var))),
        )

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, versions)))
