"""What a kernel's body says about its parameters: which are written, and which hold indices."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm.ir import TensorLoad
from tvm.s_tir import SBlock
from tvm.tirx import BufferStore, For, IterVar, PrimFunc


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_output: bool = False
    index_range: range | None = None  # the values that are safe, if it indexes another tensor
    is_unguarded: bool = False  # nothing in the kernel could make another index safe


def nodes_of(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def parameters_of(func: PrimFunc) -> list[Parameter]:
    blocks = nodes_of(func.body, SBlock)
    written = {store.buffer for store in nodes_of(func.body, BufferStore)}
    written |= {region.source for block in blocks for region in block.writes}
    limits = _index_limits(func)
    tirx = tvm.tirx
    guards = (
        tirx.IfThenElse,
        tirx.Select,
        tirx.Min,
        tirx.Max,
        tirx.FloorMod,
        tirx.Mod,
        tvm.ir.Call,
    )
    is_unguarded = bool(limits) and not nodes_of(func.body, guards)
    return [
        Parameter(
            str(tensor.name),
            tuple(int(extent) for extent in tensor.shape),
            str(tensor.dtype),
            tensor in written,
            range(limits[tensor]) if tensor in limits else None,
            is_unguarded,
        )
        for tensor in func.params
    ]


def longest_reduction(func: PrimFunc) -> int:
    """The most terms that go into one element, which is what rounding errors grow with."""
    lengths = (
        math.prod(
            int(axis.dom.extent)
            for axis in block.iter_vars
            if axis.iter_type == IterVar.CommReduce and isinstance(axis.dom.extent, tvm.tirx.IntImm)
        )
        for block in nodes_of(func.body, SBlock)
    )
    return max(lengths, default=1)


def tensor_dtypes(func: PrimFunc) -> set[str]:
    """The types of the parameters and of every intermediate tensor."""
    stored = [store.buffer for store in nodes_of(func.body, BufferStore)]
    return {str(tensor.dtype) for tensor in [*func.params, *stored]}


def _index_limits(func: PrimFunc) -> dict[Any, int]:
    """For each tensor whose values end up in an index, the first value that is too large."""
    stores = nodes_of(func.body, BufferStore)
    accesses = [(store.buffer, store.indices) for store in stores]
    accesses += [(load.source, load.indices) for load in nodes_of(func.body, TensorLoad)]
    bound = {bind.var: bind.value for bind in nodes_of(func.body, tvm.tirx.Bind)}
    analyzer = _analyzer_with_loop_ranges(func)
    limits: dict[Any, int] = {}
    for tensor, indices in accesses:
        for index, extent in zip(indices, tensor.shape, strict=True):
            index = _inline(index, bound)
            for load in _integer_loads(index):
                limit = _first_unsafe_value(index, int(extent), analyzer)
                limits[load.source] = min(limit, limits.get(load.source, limit))
    for store in reversed(stores):  # indices that pass through an intermediate tensor
        if store.buffer in limits:
            limit = _first_unsafe_value(store.value, limits[store.buffer], analyzer)
            for load in _integer_loads(store.value):
                limits[load.source] = min(limit, limits.get(load.source, limit))
    return limits


def _integer_loads(expression: Any) -> list[Any]:
    return [load for load in nodes_of(expression, TensorLoad) if "int" in str(load.source.dtype)]


def _inline(expression: Any, bound: dict[Any, Any]) -> Any:
    if not bound:
        return expression
    return tvm_ffi.structural_map(
        expression, (tvm.ir.Var, lambda var: _inline(bound[var], bound) if var in bound else var)
    )


def _analyzer_with_loop_ranges(func: PrimFunc) -> Any:
    analyzer = tvm.sym.Analyzer()
    for loop in nodes_of(func.body, For):
        analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent), True)
    for block in nodes_of(func.body, SBlock):
        for axis in block.iter_vars:
            analyzer.bind(axis.var, axis.dom, True)
    return analyzer


def _first_unsafe_value(index: Any, extent: int, analyzer: Any) -> int:
    def overruns(value: int) -> bool:
        def constant(load: Any) -> Any:
            dtype = str(load.source.dtype)
            if "int" not in dtype:
                return load
            return tvm.tirx.const(min(value, int(tvm.tirx.max_value(dtype))), dtype)

        filled = tvm_ffi.structural_map(index, (TensorLoad, constant))
        return analyzer.const_int_bound(analyzer.simplify(filled)).max_value >= extent

    return max(1, bisect.bisect_left(range(extent), True, key=overruns))
