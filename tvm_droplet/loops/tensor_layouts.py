"""Have a kernel find one of its tensors in another layout."""

from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from ..shapes.sizes import Extent, size_of, varies
from .code import index
from .loop_nest import nodes_of

Placement = Callable[[Sequence[tirx.Expr]], Sequence[tirx.Expr]]


def with_layout(
    func: tirx.PrimFunc, position: int, shape: Sequence[Extent], place: Placement
) -> tirx.PrimFunc:
    """`place` takes an element's indices to those in a tensor of the new `shape`."""
    old = func.params[position]
    new = tirx.decl_buffer(list(map(index, shape)), old.dtype, old.name)
    return with_tensor(func, position, new, place)


def with_tensor(
    func: tirx.PrimFunc,
    position: int,
    new: tirx.Var,
    place: Placement,
    widen: Callable[[tirx.Expr], tirx.Expr] = lambda x: x,
) -> tirx.PrimFunc:
    """What is read from the `new` one passes through `widen`."""
    old = func.params[position]

    def load(node: tvm.ir.TensorLoad) -> tvm.ir.Expr:
        return widen(new[tuple(place(node.indices))]) if node.source.same_as(old) else node

    def store(node: tirx.BufferStore) -> tirx.BufferStore:
        is_ours = node.buffer.same_as(old)
        return tirx.BufferStore(new, node.value, list(place(node.indices))) if is_ours else node

    def region(node: tvm.ir.TensorRegion) -> tvm.ir.TensorRegion:
        return new[tuple(slice(0, n) for n in new.shape)] if node.source.same_as(old) else node

    rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tvm.ir.TensorRegion, region)]
    parameters = [new if p.same_as(old) else p for p in func.params]
    return tirx.PrimFunc(
        parameters, tvm_ffi.structural_map(func.body, rules), func.ret_type, func.attrs
    )


def with_plain_shapes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A variable for each formula in its tensors' shapes, which TVM would multiply out."""
    names: dict[Extent, tvm.ir.Var] = {}
    for position, tensor in enumerate(func.params):
        is_formula = [not isinstance(n, tirx.IntImm | tvm.ir.Var) for n in tensor.shape]
        # Declaring it anew also drops a layout in which TVM has left a former variable.
        if varies(tensor.shape) and reads_by_element(func):
            shape = [
                names.setdefault(size_of(n), tvm.ir.Var("extent", n.ty)) if flag else n
                for n, flag in zip(tensor.shape, is_formula, strict=True)
            ]
            func = with_layout(func, position, shape, list)
    return func


def reads_by_element(func: tirx.PrimFunc) -> bool:
    """Whether it takes no tensor's address, and so can have any layout."""
    names = [getattr(call.op, "name", "") for call in nodes_of(func.body, tvm.ir.Call)]
    blocks = nodes_of(func.body, tvm.s_tir.SBlock)
    marks = "address", "access_ptr", "buffer_data", "call_", "tvm_"
    return not any(block.match_buffers for block in blocks) and not any(
        mark in name or not name for name in names for mark in marks
    )
