"""Slice and Split, which take evenly spaced elements along some axes."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tvm import relax, te, tirx
from tvm.relax import op

from ....shapes.sizes import Extent, ceil_div, expression_of, larger, smaller, varies
from .node import Node, converts, shape_of

_ENDLESS = 2**31 - 1  # exporters write "to the end" as this or more


class Stretch(NamedTuple):
    """The elements that are taken along one axis."""

    first: Extent
    length: Extent
    step: int = 1


@converts("Slice")
def _slice(node: Node) -> relax.Expr:
    x, given = node.data, node.attributes  # before opset 10, its settings are attributes
    starts, stops = node.extents(1, given.get("starts", ())), node.extents(2, given.get("ends", ()))
    axes = node.extents(3, given.get("axes", range(len(starts))))
    steps = node.extents(4, [1] * len(starts))
    shape, stretches = shape_of(x), {}
    for axis, start, stop, step in zip(map(int, axes), starts, stops, map(int, steps), strict=True):
        stretches[axis % len(shape)] = _stretch(shape[axis], start, stop, step)
    return part_of(node, x, stretches)


@converts("Split")
def _split(node: Node) -> relax.Expr:
    x = node.data
    axis, count = node.attributes.get("axis", 0) % x.ty.ndim, node.output_count
    size = shape_of(x)[axis]
    even = [ceil_div(size, count)] * (count - 1)
    lengths = node.extents(1, node.attributes.get("split", [*even, size - sum(even)]))
    starts = list(itertools.accumulate(lengths[:-1], initial=0))
    if count > 1 and not node.is_varying:  # one kernel writes all parts
        return op.split(x, starts[1:], axis)
    stretches = map(Stretch, starts, lengths)
    return relax.Tuple([part_of(node, x, {axis: stretch}) for stretch in stretches])


def part_of(node: Node, x: relax.Expr, by_axis: Mapping[int, Stretch]) -> relax.Expr:
    """The other axes stay whole."""
    shape = shape_of(x)
    whole = [Stretch(0, size) for size in shape]
    stretches = [by_axis.get(axis, own) for axis, own in enumerate(whole)]
    if stretches == whole:
        return x
    if not varies([*shape, *itertools.chain(*stretches)]):  # TVM's operator follows a layout
        firsts, _, steps = zip(*by_axis.values(), strict=True)
        stops = [_stop_of(stretch, shape[axis]) for axis, stretch in by_axis.items()]
        return node.emit(op.strided_slice(x, list(by_axis), firsts, stops, steps))

    def strided_slice(data: te.Tensor, axes: list[list[tirx.Expr]]) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            return data(*(first + n * step for n, (first, _, step) in zip(i, axes, strict=True)))

        return te.compute([length for _, length, _ in axes], element, name="slice")

    return node.builder.emit_te(strided_slice, x, [list(map(expression_of, s)) for s in stretches])


def _stretch(size: Extent, start: Extent, stop: Extent, step: int) -> Stretch:
    if step > 0:
        first, end = _place(start, size, 0, size), _place(stop, size, 0, size)
        length = ceil_div(end - first, step)
    else:
        first, end = _place(start, size, 0, size - 1), _place(stop, size, -1, size - 1)
        length = ceil_div(first - end, -step)
    return Stretch(first, larger(length, 0), step)


def _place(index: Extent, size: Extent, least: Extent, most: Extent) -> Extent:
    """An index counted from the start of its axis, and kept within limits."""
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return most if index > 0 else least
    return smaller(larger(index if index >= 0 else index + size, least), most)


def _stop_of(stretch: Stretch, size: Extent) -> Extent:
    """As in Python, where -1 is the last element and not the place before the first."""
    stop = stretch.first + stretch.length * stretch.step
    return smaller(stop, size) if stop >= 0 else -size - 1
