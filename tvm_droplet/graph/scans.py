"""Running sums and sorting for a GPU, where TVM's forms for the CPU would read device memory.

Each output is a reduction of its own, so the work grows with the square of the axis's length.
"""

from tvm import relax, te, tirx

from .patterns import Graph
from .relax_graph import operator_of


def scans_for_gpus(graph: Graph, call: relax.Call) -> relax.Expr | None:
    forms = {"cumsum": _scan, "topk": _top, "sort": _sort, "argsort": _sort}
    form = forms.get(operator_of(call))
    return form(graph.builder, call) if form else None


def _scan(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, axis = call.args[0], call.attrs.axis
    if axis is None:
        data, axis = builder.emit(relax.op.reshape(data, [-1])), 0
    reach, dtype = 0 if call.attrs.exclusive else 1, str(call.ty.dtype)

    def cumsum(x: te.Tensor, axis: int) -> te.Tensor:
        k = te.reduce_axis((0, x.shape[axis]), name="k")

        def term(i: tuple) -> tirx.Expr:
            value = x(*_at(i, axis, k)).astype(dtype)
            return tirx.Select(k < i[axis] + reach, value, tirx.const(0, dtype))

        return te.compute(x.shape, lambda *i: te.sum(term(i), axis=k), name="cumsum")

    return builder.call_te(cumsum, data, int(axis) % data.ty.ndim)


def _top(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    settings, data = call.attrs, call.args[0]
    wanted = {"values": slice(1), "indices": slice(1, 2), "both": slice(2)}[str(settings.ret_type)]
    order = int(settings.axis) % data.ty.ndim, bool(settings.largest), int(settings.k)
    dtype = str(settings.dtype)
    return builder.call_te(
        lambda x: _ranked(x, *order, dtype)[wanted], data, primfunc_name_hint="topk"
    )


def _sort(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, gives_places = call.args[0], call.op.name == "relax.argsort"
    order = int(call.attrs.axis) % data.ty.ndim, bool(call.attrs.descending), 0
    dtype = str(call.ty.dtype) if gives_places else "int64"
    return builder.call_te(
        lambda x: _ranked(x, *order, dtype)[gives_places], data, primfunc_name_hint="sort"
    )


def _ranked(x: te.Tensor, axis: int, descending: bool, count: int, dtype: str) -> list[te.Tensor]:
    """The first `count` values in order, or with 0 all, and their places. Ties keep their order."""
    j, k = (te.reduce_axis((0, x.shape[axis]), name=name) for name in "jk")

    def precedes(i: tuple) -> tirx.Expr:
        ours, other = x(*i), x(*_at(i, axis, j))
        is_before = other > ours if descending else other < ours
        return tirx.any(is_before, tirx.all(other == ours, j < i[axis])).astype("int32")

    ranks = te.compute(x.shape, lambda *i: te.sum(precedes(i), axis=j), name="ranks")

    def place(i: tuple) -> tirx.Expr:
        return tirx.Select(
            ranks(*_at(i, axis, k)) == i[axis], k.astype(dtype), tirx.const(0, dtype)
        )

    shape = _at(tuple(x.shape), axis, count or x.shape[axis])
    places = te.compute(shape, lambda *i: te.max(place(i), axis=k), name="places")
    return [te.compute(shape, lambda *i: x(*_at(i, axis, places(*i))), name="values"), places]


def _at(indices: tuple, axis: int, position: object) -> tuple:
    return (*indices[:axis], position, *indices[axis + 1 :])
