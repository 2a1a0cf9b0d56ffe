"""Padding that repeats or mirrors the ends of rows."""

import math
from collections.abc import Sequence
from functools import partial

from tvm import relax

from ..graph.padding import source_of
from ..graph.patterns import Graph, sizes_of
from ..graph.relax_graph import operator_of
from ..loops.code import Code, Tensor, shape_of
from .context import Context
from .handwritten import handwritten


def match_borders(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    """Its formula would gather every value of a row, where only those of the borders need that."""
    if operator_of(call) != "nn.pad" or call.attrs.pad_mode == "constant" or not sizes_of(call):
        return None
    widths = list(map(int, call.attrs.pad_width))
    if not any(widths[-2:]):
        return None
    write = partial(_write, str(call.attrs.pad_mode), widths)
    return handwritten(graph, "pad", write, context.lanes, call.args[:1], call.ty)


def _write(mode: str, widths: Sequence[int], code: Code, x: Tensor, out: Tensor) -> None:
    (*rows, _), length, (before, after) = shape_of(out), shape_of(x)[-1], widths[-2:]
    with code.jobs(math.prod(rows)) as (number,):
        at = code.place(number, rows)
        axes = zip(at, widths[::2], x.shape, strict=False)
        row = [code.let(source_of(mode, step - start, size)) for step, start, size in axes]
        for column in code.in_lanes(length):
            code.store(out, [*at, before + column], x[(*row, column)])
        for first, count in (0, before), (before + length, after):
            with code.loop(count) as step:
                column = source_of(mode, step + first - before, x.shape[-1])
                code.store(out, [*at, step + first], x[(*row, column)])
