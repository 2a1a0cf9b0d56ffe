"""Store a table once that is also a matmul's weights, as a language model's vocabulary is.

The matmul decides the layout, for it reads the whole table. A lookup reads a few rows, and follows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from ..cpu.microkernels import for_stored_floats
from ..cpu.packing import in_strips
from ..loops.loop_nest import nodes_of
from ..loops.tensor_layouts import with_tensor
from .patterns import Graph, rewritten
from .relax_graph import calls_of, operator_of

_LEAST_SHARED = 1 << 16  # of elements


def lookup_shapes(mod: tvm.IRModule) -> set[tuple[int, ...]]:
    """Those of the tables that could be shared."""
    tables = [table for call in calls_of(mod, "call_tir") for _, table in _tables(mod, call)]
    tables += [call.args[0] for call in calls_of(mod, "take")]
    shapes = (tuple(x.value.shape) for x in tables if isinstance(x, tvm.ir.GenericConst))
    return {shape for shape in shapes if np.prod(shape) >= _LEAST_SHARED}


def share_transposed(mod: tvm.IRModule) -> tvm.IRModule:
    """Exporters store the matmul's weights as a transposed copy of the table."""
    weights = [
        call.args[1][int(position)]
        for call in calls_of(mod, "call_tir")
        for position in mod[call.args[0]].attrs.get("layout_free_buffers", ())
    ]
    swap = tirx.IndexMap.from_func(lambda row, column: [column, row])
    packed = [
        x
        for call in calls_of(mod, "call_tir")
        for x in call.args[1].fields
        if isinstance(x, tvm.ir.GenericConst) and x.ty.ndim == 3
    ]

    def rule(graph: Graph, call: relax.Call) -> relax.Expr | None:
        for position, table in _tables(mod, call):
            for twin in weights:
                if _are_transposes(table, twin):
                    return _reading(graph.builder, mod, call, position, twin, swap)
            for strips in packed:
                if _are_strips_of(table, strips):
                    layout = _in_strips(int(strips.ty.shape[2]))
                    return _reading(graph.builder, mod, call, position, strips, layout)
        return None

    return rewritten(mod, rule)


def share_repacked(mod: tvm.IRModule, repackings: Sequence[relax.Call]) -> tvm.IRModule:
    """Let lookups read a table as one of these calls repacks it."""

    def rule(graph: Graph, call: relax.Call) -> relax.Expr | None:
        for position, table in _tables(mod, call):
            for repacking in repackings:
                if len(sources := repacking.args[1]) == 1 and sources[0].same_as(table):
                    (store,) = nodes_of(mod[repacking.args[0]].body, tirx.BufferStore)
                    layout = tirx.IndexMap(store.value.indices, store.indices, None)
                    return _reading(
                        graph.builder, mod, call, position, graph.emit(repacking), layout
                    )
        return None

    return rewritten(mod, rule)


def _tables(mod: tvm.IRModule, call: relax.Call) -> Iterator[tuple[int, tvm.ir.GenericConst]]:
    """The large constant matrices in which a kernel looks rows up."""
    if operator_of(call) != "call_tir":
        return
    func = mod[call.args[0]]
    if func.attrs.get("tirx.is_scheduled"):
        return
    for position, argument in enumerate(call.args[1].fields):
        if not isinstance(argument, tvm.ir.GenericConst) or argument.ty.ndim != 2:
            continue
        if np.prod(argument.value.shape) >= _LEAST_SHARED and _looks_up(
            func, func.params[position]
        ):
            yield position, argument


def _looks_up(func: tirx.PrimFunc, table: tirx.Var) -> bool:
    loads = [load for load in nodes_of(func.body, tvm.ir.TensorLoad) if load.source.same_as(table)]
    return any(nodes_of(load.indices, tvm.ir.TensorLoad) for load in loads)


def _are_transposes(a: tvm.ir.GenericConst, b: tvm.ir.GenericConst) -> bool:
    if tuple(a.value.shape) != tuple(b.value.shape)[::-1] or a.value.dtype != b.value.dtype:
        return False
    return np.array_equal(np.from_dlpack(a.value), np.from_dlpack(b.value).T)


def _are_strips_of(table: tvm.ir.GenericConst, strips: tvm.ir.GenericConst) -> bool:
    """Whether a template has packed the table's transpose as these."""
    (rows, columns), (count, depth, lanes) = table.value.shape, strips.value.shape
    if (count, depth) != (-(-rows // lanes), columns):
        return False
    values = np.from_dlpack(table.value)
    if table.value.dtype != strips.value.dtype:
        microkernel = for_stored_floats(str(strips.value.dtype))
        if values.dtype != np.float32 or not (microkernel and microkernel.holds(values)):
            return False
        values = microkernel.stored(values)
    return np.array_equal(in_strips(values.T, lanes), np.from_dlpack(strips.value))


def _in_strips(lanes: int) -> tirx.IndexMap:
    return tirx.IndexMap.from_func(lambda row, column: [row // lanes, column, row % lanes])


def _reading(
    builder: relax.BlockBuilder,
    mod: tvm.IRModule,
    call: relax.Call,
    position: int,
    table: relax.Expr,
    layout: tirx.IndexMap,
) -> relax.Expr:
    """The call with `table` at `position`, whose elements lie as `layout` says."""
    func = mod[call.args[0]]
    old = func.params[position]

    def place(indices: Sequence[tvm.ir.Expr]) -> Sequence[tvm.ir.Expr]:
        # An index beyond the table must not land in the last panel's spare room.
        places = [
            tirx.Select(i < size, i, tirx.const(-1, str(i.ty)))
            if nodes_of(i, tvm.ir.TensorLoad)
            else i
            for i, size in zip(indices, old.shape, strict=True)
        ]
        return layout.map_indices([place.astype("int64") for place in places])

    new = tirx.decl_buffer(list(table.ty.shape), str(table.ty.dtype), old.name)
    microkernel = for_stored_floats(str(new.dtype)) if new.dtype != old.dtype else None
    changed = with_tensor(
        func, position, new, place, microkernel.restored if microkernel else lambda x: x
    )
    arguments = [table if i == position else x for i, x in enumerate(call.args[1].fields)]
    kernel = builder.add_func(changed, call.args[0].name_hint)
    return relax.Call(call.op, [kernel, relax.Tuple(arguments)], call.attrs, call.ty_args)
