"""Whether a kernel can be run on any part of a range, as a matmul can on any of its rows."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock

from .loop_nest import nodes_of, uses
from .tensor_layouts import reads_by_element


def is_separable_along(func: tirx.PrimFunc, size: tvm.ir.Var) -> bool:
    """Whether each step of that size's range reads and writes only its own slices."""
    if not reads_by_element(func):
        return False
    blocks = [x for x in nodes_of(func.body, SBlock) if x.iter_vars]
    stores = nodes_of(func.body, tirx.BufferStore)
    inside = {store for block in blocks for store in nodes_of(block, tirx.BufferStore)}
    plain = [x for x in nodes_of(func.body, tvm.s_tir.SBlockRealize) if x.block.iter_vars]
    if not inside.issuperset(stores) or not all(map(_is_bound_plainly, plain)):
        return False
    loops = [loop for loop in nodes_of(func.body, tirx.For) if uses([loop.min, loop.extent], size)]
    if not all(loop.extent.same_as(size) and not uses(loop.min, size) for loop in loops):
        return False
    return all(_keeps_to_its_slices(block, size, func) for block in blocks)


def _is_bound_plainly(realize: tvm.s_tir.SBlockRealize) -> bool:
    is_whole = isinstance(realize.predicate, tirx.IntImm)
    return is_whole and all(isinstance(x, tvm.ir.Var | tirx.IntImm) for x in realize.iter_values)


def _keeps_to_its_slices(block: SBlock, size: tvm.ir.Var, func: tirx.PrimFunc) -> bool:
    axes = [axis for axis in block.iter_vars if uses(axis.dom.extent, size)]
    if len(axes) > 1 or any(
        x.iter_type != x.DataPar or not x.dom.extent.same_as(size) for x in axes
    ):
        return False
    code = [block.body, *([] if block.init is None else [block.init])]
    stores, loads = nodes_of(code, tirx.BufferStore), nodes_of(code, tvm.ir.TensorLoad)
    accesses = [(x.buffer, x.indices) for x in stores] + [(x.source, x.indices) for x in loads]
    for tensor, indices in accesses:
        for extent, index in zip(tensor.shape, indices, strict=True):
            is_sliced = bool(axes) and extent.same_as(size) and index.same_as(axes[0].var)
            if uses(extent, size) and not is_sliced:
                return False
    for tensor in (store.buffer for store in stores):
        is_whole = not any(map(size.same_as, tensor.shape))  # and so written again for each chunk
        if is_whole and (axes or any(map(tensor.same_as, func.params))):
            return False
    # Without those slices, nothing may be left of the axis or of its length.
    blank = tvm.ir.TensorLoad, lambda load: _without_slices(load, size)
    rest = [
        tvm_ffi.structural_map(x, blank)
        for store in stores
        for x in [store.value, *_others(store.buffer, store.indices, size)]
    ]
    conditions = nodes_of(code, (tirx.IfThenElse, tirx.Bind, tirx.For))
    return not conditions and not any(uses(rest, var) for var in [size, *(x.var for x in axes)])


def _others(tensor: tirx.Var, indices: Sequence[tirx.Expr], size: tvm.ir.Var) -> list[tirx.Expr]:
    return [i for i, n in zip(indices, tensor.shape, strict=True) if not n.same_as(size)]


def _without_slices(load: tvm.ir.TensorLoad, size: tvm.ir.Var) -> tirx.Expr:
    """A stand-in that has only the load's other indices in it."""
    total = sum(
        (i.astype("int64") for i in _others(load.source, load.indices, size)),
        tirx.const(1, "int64"),
    )
    return tirx.call_pure_extern(str(load.ty), "load", total)
