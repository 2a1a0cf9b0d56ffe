"""Concatenation and padding, as kernels that a library can leave out.

Their parts' producers then write straight into the whole: see `program.views`.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax, tirx

from ..cpu.cpu import Cpu
from ..graph.patterns import Graph, sizes_of, whole_numbers
from ..graph.relax_graph import operator_of
from ..loops.code import Code
from ..runtime.dimensions import from_json
from ..shapes.sizes import Extent, from_formula, larger, varies
from .context import Context
from .handwritten import as_kernel, declared, elements

_KEY = "droplet.assembly"
_IMAGE_RANK = 4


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
        tensors = [declared(part.shape, self.dtype, "part") for part in parts]
        whole, code = declared(self.shape, self.dtype, "whole"), Code(self.lanes)
        for part, tensor in zip(parts, tensors, strict=True):
            for at in elements(code, part.shape):
                code.store(whole, _moved(at, part.start), tensor[tuple(at)])
        for border in self._borders():
            for at in elements(code, border.shape):
                code.store(whole, _moved(at, border.start), tirx.const(self.fill, self.dtype))
        noted = json.dumps(self, default=lambda size: size.formula)
        return as_kernel(code, [*tensors, whole]).with_attr(_KEY, noted)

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
    """Along the last axis: of an image's channels in whole vectors, or of long and ragged parts.

    Any other may as well fuse with what follows. In those, all lanes of a vector choose alike.
    """
    if operator_of(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    shape, values, lanes = sizes_of(call), list(call.args[0].fields), context.lanes
    if not shape or call.attrs.axis is None or (int(call.attrs.axis) + 1) % len(shape):
        return None
    parts = []
    start: Extent = 0
    for sizes in map(sizes_of, values):
        if not sizes:
            return None
        parts.append(Part(sizes, [*[0] * (len(shape) - 1), start]))
        start += sizes[-1]
    lengths = [part.shape[-1] for part in parts]
    if all(length % lanes == 0 for length in lengths):
        is_wanted = len(shape) >= _IMAGE_RANK
    else:
        is_wanted = not varies(lengths) and min(map(int, lengths)) >= lanes
    return (
        Assembly(shape, parts, lanes).call(graph.builder, "concat", values) if is_wanted else None
    )


def assembly_of(func: tirx.PrimFunc) -> Assembly | None:
    if (text := func.attrs.get(_KEY)) is None:
        return None
    shape, parts, *rest = json.loads(str(text))
    return Assembly(_sizes(shape), [Part(*map(_sizes, part)) for part in parts], *rest)


def _sizes(formulas: list[int | str | list]) -> list[Extent]:
    return [from_formula(from_json(formula)) for formula in formulas]


def _moved(at: Sequence[tirx.Expr], start: Sequence[Extent]) -> list[tirx.Expr]:
    return [i + offset for i, offset in zip(at, start, strict=True)]
