"""Running sums and scatters. Their steps must keep their order, and each takes a whole row."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import relax, tirx
from tvm.relax import op

from ..graph.patterns import Graph, sizes_of
from ..graph.relax_graph import operator_of
from ..loops.code import Code, Tensor, shape_of
from .context import Context
from .handwritten import elements, handwritten

#: From the value so far and an update, the new value.
Combination = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]
_COMBINATIONS: dict[str, Combination] = {
    **{"update": lambda _, new: new, "add": operator.add, "mul": operator.mul},
    **{"max": tirx.max, "min": tirx.min},
}


def match_running_sum(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    """Down the columns. TVM sums one column at a time, across all rows."""
    if operator_of(call) != "cumsum" or call.attrs.axis is None or not sizes_of(call.args[0]):
        return None
    if (
        not (shape := sizes_of(call))
        or (axis := int(call.attrs.axis) % len(shape)) == len(shape) - 1
    ):
        return None
    parts = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
    write, x = partial(_running_sum, bool(call.attrs.exclusive)), op.reshape(call.args[0], parts)
    sums = handwritten(
        graph, "cumsum", write, context.lanes, [x], relax.TensorType(parts, "float32")
    )
    return op.reshape(sums, shape)


def _running_sum(is_exclusive: bool, code: Code, x: Tensor, out: Tensor) -> None:
    count, rows, columns = shape_of(x)
    with code.jobs(count) as (number,):
        totals = code.scratch([columns])
        for column in code.in_lanes(columns):
            code.store(totals, [column], tirx.const(0, "float32"))
        with code.loop(rows) as row:
            for column in code.in_lanes(columns):
                if is_exclusive:
                    code.store(out, [number, row, column], totals[column])
                code.store(totals, [column], totals[column] + x[number, row, column])
                if not is_exclusive:
                    code.store(out, [number, row, column], totals[column])


def match_scatter(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    if (name := operator_of(call)) not in ("scatter_nd", "scatter_elements"):
        return None
    shapes = [sizes_of(value, str(value.ty.dtype)) for value in call.args]
    if not all(shapes) or str(call.ty.dtype) == "bool":
        return None
    combine = _COMBINATIONS[str(call.attrs.reduction)]
    if name == "scatter_nd":
        write = partial(_scatter_slices, combine)
    else:
        write = partial(_scatter_elements, combine, int(call.attrs.axis) % call.ty.ndim)
    return handwritten(graph, name, write, context.lanes, list(call.args), call.ty)


def _scatter_slices(
    combine: Combination, code: Code, x: Tensor, places: Tensor, updates: Tensor, out: Tensor
) -> None:
    _copy(code, x, out)
    *counts, rank = shape_of(places)
    inner = shape_of(out)[int(rank) :]
    with code.loops(counts) as update:
        start = [code.let(places[(*update, axis)].astype("int64")) for axis in range(int(rank))]
        with code.loops(inner[:-1]) as row:
            for rest in ([*row, column] for column in code.in_lanes(inner[-1])) if inner else [[]]:
                at = (*start, *rest)
                code.store(out, at, combine(out[at], updates[(*update, *rest)]))


def _scatter_elements(
    combine: Combination,
    axis: int,
    code: Code,
    x: Tensor,
    places: Tensor,
    updates: Tensor,
    out: Tensor,
) -> None:
    _copy(code, x, out)
    with code.loops(shape_of(places)) as update:
        at = (*update[:axis], code.let(places[tuple(update)].astype("int64")), *update[axis + 1 :])
        code.store(out, at, combine(out[at], updates[tuple(update)]))


def _copy(code: Code, x: Tensor, out: Tensor) -> None:
    for at in elements(code, shape_of(x)):
        code.store(out, at, x[tuple(at)])
