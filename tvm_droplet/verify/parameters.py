"""What a kernel's body says about its parameters: which are written, and which hold indices."""

import bisect
import math
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad
from tvm.s_tir import SBlock, SBlockRealize
from tvm.tirx import BufferStore, For, PrimFunc

from ..loops.loop_nest import LoopNest, nodes_of
from ..runtime.tensors import TensorSpec

_DIVISIONS = tirx.Div, tirx.FloorDiv, tirx.Mod, tirx.FloorMod
_GUARDS = (tirx.IfThenElse, tirx.Select, tirx.Min, tirx.Max, tvm.ir.Call, *_DIVISIONS)


@dataclass(frozen=True)
class Parameter(TensorSpec):
    is_output: bool = False
    is_guarded: bool = False  # the kernel might make an index beyond the limit safe

    @property
    def valid_indices(self) -> range | None:
        return None if self.index_limit is None or self.is_guarded else range(self.index_limit)


def names_of(func: PrimFunc) -> list[str]:
    """Of its parameters. Unnamed TE placeholders all have one, and get a number."""
    names: list[str] = []
    for name in (str(parameter.name) for parameter in func.params):
        names.append(f"{name}_{len(names)}" if name in names else name)
    return names


def parameters_of(func: PrimFunc) -> list[Parameter]:
    blocks = nodes_of(func.body, SBlock)
    written = {store.buffer for store in nodes_of(func.body, BufferStore)}
    written |= {region.source for block in blocks for region in block.writes}
    # A loop whose length comes from data, as over a sparse row, bounds its indices too.
    has_open_loop = any(nodes_of(loop.extent, TensorLoad) for loop in nodes_of(func.body, For))
    limits, is_guarded = _index_limits(func), has_open_loop or bool(nodes_of(func.body, _GUARDS))
    parameters: list[Parameter] = []
    for name, tensor in zip(names_of(func), func.params, strict=True):
        shape = tuple(map(int, tensor.shape))
        facts = limits.get(tensor), tensor in written, is_guarded
        parameters.append(Parameter(name, shape, str(tensor.dtype), *facts))
    return parameters


def rereads(func: PrimFunc, tensor: tirx.Var) -> bool:
    """Whether the kernel loads from `tensor`, other than a running sum that it has started."""

    def loads(root: tirx.Stmt) -> int:
        return sum(load.source.same_as(tensor) for load in nodes_of(root, TensorLoad))

    return loads(func.body) > sum(loads(block.body) for block in _sums(func, tensor))


def is_started(func: PrimFunc, tensor: tirx.Var) -> bool:
    """Whether a block's ``T.init()`` stores to it."""
    return bool(_sums(func, tensor))


def has_branches(func: PrimFunc) -> bool:
    """Whether data decides if some statement runs."""
    tests = [x.condition for x in nodes_of(func.body, (tirx.IfThenElse, tirx.While))]
    tests += [x.predicate for x in nodes_of(func.body, SBlockRealize)]
    return bool(nodes_of(tests, TensorLoad))


def _sums(func: PrimFunc, tensor: tirx.Var) -> list[SBlock]:
    def starts(init: tirx.Stmt) -> bool:
        return any(store.buffer.same_as(tensor) for store in nodes_of(init, BufferStore))

    return [b for b in nodes_of(func.body, SBlock) if b.init is not None and starts(b.init)]


def fills(func: PrimFunc, tensor: tirx.Var) -> bool:
    """Whether it is plain that the kernel writes every element of `tensor`."""
    if nodes_of(func.body, (tirx.IfThenElse, tirx.While)):
        return False
    for realize in nodes_of(func.body, SBlockRealize):
        block, is_whole = realize.block, isinstance(realize.predicate, tirx.IntImm)
        if is_whole and isinstance(block.body, BufferStore) and block.body.buffer.same_as(tensor):
            nest = LoopNest(block)
            axes = [block.iter_vars[i].var for i in nest.spatial]
            is_direct = all(any(map(axis.same_as, block.body.indices)) for axis in axes)
            if is_direct and nest.outputs == math.prod(map(int, tensor.shape)):
                return True
    return False


def _index_limits(func: PrimFunc) -> dict[tirx.Var, int]:
    """For each tensor whose values end up in an index, the first value that is too large."""
    stores = nodes_of(func.body, BufferStore)
    accesses = [(store.buffer, store.indices) for store in stores]
    accesses += [(load.source, load.indices) for load in nodes_of(func.body, TensorLoad)]
    bound = {bind.var: bind.value for bind in nodes_of(func.body, tirx.Bind)}
    analyzer = _analyzer_with_loop_ranges(func)
    limits: dict[tirx.Var, int] = {}

    def note(index: tirx.Expr, extent: int) -> None:
        for load in nodes_of(index, TensorLoad):
            if "int" in str(load.source.dtype):
                limit = _first_unsafe_value(index, extent, analyzer)
                limits[load.source] = min(limit, limits.get(load.source, limit))

    for tensor, indices in accesses:
        for index, extent in zip(indices, tensor.shape, strict=True):
            note(_inline(index, bound), int(extent))
    for store in reversed(stores):  # indices that pass through an intermediate tensor
        if store.buffer in limits:
            note(store.value, limits[store.buffer])
    return limits


def _inline(expression: tirx.Expr, bound: dict[tirx.Var, tirx.Expr]) -> tirx.Expr:
    if not bound:
        return expression
    return tvm_ffi.structural_map(
        expression, (tvm.ir.Var, lambda var: _inline(bound[var], bound) if var in bound else var)
    )


def _analyzer_with_loop_ranges(func: PrimFunc) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for loop in nodes_of(func.body, For):
        analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent), True)
    for block in nodes_of(func.body, SBlock):
        for axis in block.iter_vars:
            analyzer.bind(axis.var, axis.dom, True)
    return analyzer


def _first_unsafe_value(index: tirx.Expr, extent: int, analyzer: tvm.sym.Analyzer) -> int:
    def overruns(value: int) -> bool:
        def constant(load: TensorLoad) -> tirx.Expr:
            dtype = str(load.source.dtype)
            if "int" not in dtype:
                return load
            return tirx.const(min(value, int(tirx.max_value(dtype))), dtype)

        filled = tvm_ffi.structural_map(index, (TensorLoad, constant))
        try:
            return analyzer.const_int_bound(analyzer.simplify(filled)).max_value >= extent
        except RuntimeError:  # the value is a divisor of 0
            return False

    return max(1, bisect.bisect_left(range(extent), True, key=overruns))
