"""Concatenation and padding, as kernels that a library can leave out.

Their parts' producers then write straight into the whole: see `program.views`.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import relax, tirx

from ..cpu.cpu import ANY_CPU, Cpu
from ..graph.patterns import Graph, sizes_of, whole_numbers
from ..graph.relax_graph import OPAQUE, operator_of
from ..loops.code import Code, Tensor, index
from ..loops.loop_nest import opaque_block
from ..runtime.dimensions import from_json
from ..shapes.sizes import Extent, from_formula, larger, usual, varies
from .context import Context

_KEY = "droplet.assembly"
_COPY_CYCLES = 2  # for a vector


class Part(NamedTuple):
    shape: Sequence[Extent]
    start: Sequence[Extent]


class Assembly(NamedTuple):
    shape: Sequence[Extent]
    parts: Sequence[Part]
    lanes: int
    fill: float | None = None  # around the one part of a padded tensor
    dtype: str = "float32"

    def kernel(self, copied: Sequence[int] | None = None) -> tirx.PrimFunc:
        """It takes the parts that are to be `copied`, by default all, and then the whole."""
        parts = self.parts if copied is None else [self.parts[number] for number in copied]
        tensors = [_tensor(part.shape, self.dtype, "part") for part in parts]
        whole, code = _tensor(self.shape, self.dtype, "whole"), Code(self.lanes)
        for part, tensor in zip(parts, tensors, strict=True):
            for at in _elements(code, part.shape):
                code.store(whole, _moved(at, part.start), tensor[tuple(at)])
        for border in self._borders():
            for at in _elements(code, border.shape):
                code.store(whole, _moved(at, border.start), tirx.const(self.fill, self.dtype))
        func = tirx.PrimFunc([*tensors, whole], opaque_block("root", code.finish()))
        notes = {"op_pattern": OPAQUE, "tirx.is_scheduled": True, "tirx.noalias": True}
        return func.with_attr(
            notes | {"s_tir": True, _KEY: json.dumps(self, default=lambda size: size.formula)}
        )

    def call(
        self, builder: relax.BlockBuilder, name: str, parts: Sequence[relax.Expr]
    ) -> relax.Expr:
        kernel = builder.add_func(self.kernel(), name)
        return relax.call_tir(kernel, list(parts), relax.TensorType(self.shape, self.dtype))

    def _borders(self) -> list[Part]:
        borders, (inside, first) = [], self.parts[0]
        for axis, size in enumerate(self.shape if self.fill is not None else ()):
            end = first[axis] + inside[axis]
            for start, length in (0, first[axis]), (end, size - end):
                shape = [*inside[:axis], length, *self.shape[axis + 1 :]]
                corner = [*first[:axis], start, *[0] * (len(shape) - axis - 1)]
                if length != 0:
                    borders.append(Part(shape, corner))
        return borders


def padded(
    graph: Graph, value: relax.Expr, start: list[int], least: list[Extent], fill: float, cpu: Cpu
) -> relax.Expr:
    """So that it begins at `start`, in a tensor of at least some shape."""
    inside = whole_numbers(value.ty.shape)
    shape = [larger(a + b, c) for a, b, c in zip(start, inside, least, strict=True)]
    assembly = Assembly(shape, [Part(inside, start)], cpu.lanes(), fill, str(value.ty.dtype))
    return value if shape == inside else graph.emit(assembly.call(graph.builder, "pad", [value]))


def match_concatenation(graph: Graph, call: relax.Call, context: Context) -> relax.Expr | None:
    """Of channels, in whole vectors. Any other may as well fuse with what follows."""
    if operator_of(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    shape, values = sizes_of(call), list(call.args[0].fields)
    if not shape or len(shape) != 4 or call.attrs.axis is None or int(call.attrs.axis) % 4 != 3:
        return None
    parts = []
    start: Extent = 0
    for sizes in map(sizes_of, values):
        if not sizes or sizes[-1] % context.lanes != 0:
            return None
        parts.append(Part(sizes, [0, 0, 0, start]))
        start += sizes[-1]
    return Assembly(shape, parts, context.lanes).call(graph.builder, "concat", values)


def assembly_of(func: tirx.PrimFunc) -> Assembly | None:
    if (text := func.attrs.get(_KEY)) is None:
        return None
    shape, parts, *rest = json.loads(str(text))
    return Assembly(_sizes(shape), [Part(*map(_sizes, part)) for part in parts], *rest)


def _sizes(formulas: list[int | str | list]) -> list[Extent]:
    return [from_formula(from_json(formula)) for formula in formulas]


def _tensor(shape: Sequence[Extent], dtype: str, name: str) -> Tensor:
    return tirx.decl_buffer(list(map(index, shape)), dtype, name)


def _moved(at: Sequence[tirx.Expr], start: Sequence[Extent]) -> list[tirx.Expr]:
    return [i + offset for i, offset in zip(at, start, strict=True)]


def _elements(code: Code, shape: Sequence[Extent]) -> Iterator[list[tirx.Expr]]:
    rows, cpu = math.prod(shape[:-1]), ANY_CPU.with_lanes(code.lanes)
    is_large = varies(shape) or cpu.is_worth_threads(usual(math.prod(shape)), _COPY_CYCLES)
    with code.jobs(rows) if is_large else code.loops([rows]) as (row,):
        at = code.place(row, shape[:-1])
        for column in code.in_lanes(shape[-1]):
            yield [*at, column]
