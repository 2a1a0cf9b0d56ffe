"""Kernels whose loops depend on data, or must stay in order. They have no formula, and no knobs."""

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import relax, tirx

from ..cpu.cpu import ANY_CPU
from ..graph.patterns import Graph, whole_numbers
from ..graph.relax_graph import OPAQUE
from ..loops.code import Code, Tensor, index
from ..loops.loop_nest import opaque_block
from ..shapes.sizes import Extent, usual, varies

_COPY_CYCLES = 2  # for a vector


def handwritten(
    graph: Graph,
    name: str,
    write: Callable[..., None],
    lanes: int,
    inputs: Sequence[relax.Expr],
    result: relax.TensorType,
) -> relax.Expr:
    """A call of the kernel that `write` makes, from a `Code`, the inputs and the output."""
    inputs = list(map(graph.builder.normalize, inputs))
    kinds = [*(value.ty for value in inputs), result]
    tensors = [declared(whole_numbers(kind.shape), str(kind.dtype), name) for kind in kinds]
    write(code := Code(lanes), *tensors)
    return relax.call_tir(graph.builder.add_func(as_kernel(code, tensors), name), inputs, result)


def as_kernel(code: Code, tensors: Sequence[Tensor]) -> tirx.PrimFunc:
    """Nothing is fused with it, and nothing schedules it."""
    notes = {"op_pattern": OPAQUE, "tirx.is_scheduled": True, "tirx.noalias": True, "s_tir": True}
    return tirx.PrimFunc(list(tensors), opaque_block("root", code.finish())).with_attr(notes)


def declared(shape: Sequence[Extent], dtype: str, name: str) -> Tensor:
    return tirx.decl_buffer(list(map(index, shape)), dtype, name)


def elements(code: Code, shape: Sequence[Extent]) -> Iterator[list[tirx.Expr]]:
    """Of a copy: its rows are shared among the cores, and go in vectors."""
    rows, cpu = math.prod(shape[:-1]), ANY_CPU.with_lanes(code.lanes)
    is_large = varies(shape) or cpu.is_worth_threads(usual(math.prod(shape)), _COPY_CYCLES)
    with code.jobs(rows) if is_large else code.loops([rows]) as (row,):
        at = code.place(row, shape[:-1])
        for column in code.in_lanes(shape[-1]):
            yield [*at, column]
