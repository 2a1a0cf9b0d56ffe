"""One kernel for a range of sizes, made of instances that were tuned at fixed ones.

Where the steps of the range are independent, as a matmul's rows are, a call is cut into chunks of
the tuned sizes, the largest first. Otherwise an instance serves its own sizes, and the default
schedule all others.
"""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock
from tvm.target import Target

from ..frontend.kernel import RangedKernel
from ..loops.default import for_any_size
from ..loops.loop_nest import nodes_of, opaque_block, uses
from ..loops.tensor_layouts import reads_by_element, with_tensor
from ..program.finishing import finished
from ..runtime.dimensions import Dimension, Sizes
from ..shapes.ranges import tuned_sizes

_MOST_CHUNKS = 5  # each size is a task to tune
_LEAST_RATIO = 4  # between one chunk's size and the next, as nearer sizes want the same schedule


def instance_sizes(kernel: RangedKernel) -> list[Sizes]:
    """Those at which it is tuned."""
    if not is_separable(kernel):
        return tuned_sizes(kernel.dimensions)
    (x,) = kernel.dimensions
    return [{x.name: size} for size in dict.fromkeys([*x.typical, *_chunk_sizes(x)])]


def is_separable(kernel: RangedKernel) -> bool:
    """Whether it has one range, each of whose steps reads and writes only its own slices."""
    if len(kernel.dimensions) != 1 or not reads_by_element(func := kernel.func):
        return False
    size = kernel.var_of(kernel.dimensions[0])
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


def assembled(
    kernel: RangedKernel, scheduled: Callable[[tirx.PrimFunc], tirx.PrimFunc], target: Target
) -> tirx.PrimFunc:
    """`scheduled` gives an instance its best schedule."""
    func, dimensions = kernel.func, kernel.dimensions

    def body(sizes: Sizes, start: tirx.Expr | None = None) -> tirx.Stmt:
        own = scheduled(kernel.at(sizes))
        if not reads_by_element(own):  # an intrinsic takes its tensors' addresses
            own = for_any_size(kernel.at(sizes), target)
        # Now, since some of these steps need fixed sizes.
        own = tvm.s_tir.renew_defs(finished(tvm.IRModule({"main": own}), target)["main"])
        for position, tensor in enumerate(func.params):
            own = with_tensor(own, position, tensor, _shifting(tensor, start))
        return own.body

    if is_separable(kernel):
        (x,), steps = dimensions, []
        size, done = kernel.var_of(x), 0
        for chunk in _chunk_sizes(x):
            number, count = tvm.ir.Var("chunk", size.ty), (size - done) // chunk
            inner = body({x.name: chunk}, done + number * chunk)
            steps.append(tirx.For(number, size - size, count, tirx.ForKind.SERIAL, inner))
            done = size // chunk * chunk
        whole = steps[0] if len(steps) == 1 else tirx.SeqStmt(steps)
        exact: list[Sizes] = [{x.name: n} for n in x.typical if n not in _chunk_sizes(x)]
    else:
        whole, exact = for_any_size(func, target).body, tuned_sizes(dimensions)
    for sizes in exact:
        is_met = tirx.all(*(kernel.var_of(x).equal(sizes[x.name]) for x in dimensions))
        whole = tirx.IfThenElse(is_met, body(sizes), whole)
    return func.with_body(opaque_block("sizes", whole)).with_attr("tirx.is_scheduled", True)


def _chunk_sizes(dimension: Dimension) -> list[int]:
    """Each divides the one before, and the last is the range's step."""
    top = max(int(math.log2(dimension.most / dimension.step)) - 1, 0)
    stride = max(int(math.log2(_LEAST_RATIO)), math.ceil(top / (_MOST_CHUNKS - 1)))
    return [dimension.step << power for power in [*range(top, 0, -stride), 0]]


def _shifting(
    tensor: tirx.Var, start: tirx.Expr | None
) -> Callable[[Sequence[tirx.Expr]], list[tirx.Expr]]:
    def place(indices: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        pairs = zip(indices, tensor.shape, strict=True)
        return [
            i.astype(str(n.ty)) + (start if start is not None and isinstance(n, tvm.ir.Var) else 0)
            for i, n in pairs
        ]

    return place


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
