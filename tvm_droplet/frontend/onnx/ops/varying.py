"""The operators that take or make shapes, where sizes vary."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax, te, tirx
from tvm.relax import op

from ....shapes.sizes import Extent, Varies, ceil_div, expression_of, larger, smaller, varies
from ..counts import Counts, counted
from .node import (
    DependsOnData,
    Mismatch,
    Node,
    constant,
    constant_like,
    constant_of,
    converts_varying,
    filled_in,
    shape_of,
)

_ENDLESS = 2**31 - 1  # exporters write "to the end" as this or more


@converts_varying("Shape")
def _shape(node: Node) -> Any:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return counted(shape_of(_tensor(node))[start:end], "int64")


@converts_varying("Size")
def _size(node: Node) -> Any:
    return counted(math.prod(shape_of(_tensor(node))), "int64")


@converts_varying("Reshape")
def _reshape(node: Node) -> relax.Expr:
    x, shape = _tensor(node), sizes_in(node, 1)
    old = shape_of(x)
    if not node.attributes.get("allowzero"):
        shape = [old[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return op.reshape(x, filled_in(shape, old))


@converts_varying("Flatten")
def _flatten(node: Node) -> relax.Expr:
    shape, axis = shape_of(x := _tensor(node)), node.attributes.get("axis", 1)
    return op.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])])


@converts_varying("Expand")
def _expand(node: Node) -> relax.Expr:
    x, shape = _tensor(node), list[Extent]()
    for own, wanted in itertools.zip_longest(
        shape_of(x)[::-1], sizes_in(node, 1)[::-1], fillvalue=1
    ):
        if own != wanted and 1 not in (own, wanted):
            raise Mismatch(own, wanted)
        shape.insert(0, own if wanted == 1 else wanted)
    return x if shape == shape_of(x) else op.broadcast_to(x, shape)


@converts_varying("ConstantOfShape")
def _constant_of_shape(node: Node) -> relax.Expr:
    given = node.attributes.get("value")
    value = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return op.broadcast_to(constant(value, value.dtype.name), sizes_in(node, 0))


@converts_varying("Range")
def _range(node: Node) -> relax.Expr:
    (start,), (stop,), (step,) = (sizes_in(node, position) for position in range(3))
    dtype, length = next(x.dtype for x in node.inputs if isinstance(x, Counts)), stop - start
    length = larger(ceil_div(length, step) if step > 0 else ceil_div(-length, -step), 0)
    steps = node.steps(length, start, step)
    return steps if dtype == "int64" else op.astype(steps, dtype)


@converts_varying("Slice")
def _slice(node: Node) -> relax.Expr:
    x, starts, stops = _tensor(node), sizes_in(node, 1), sizes_in(node, 2)
    axes, steps = sizes_in(node, 3, range(len(starts))), sizes_in(node, 4, [1] * len(starts))
    shape, windows = shape_of(x), {}
    for axis, start, stop, step in zip(axes, starts, stops, map(int, steps), strict=True):
        size, back = shape[axis], int(step < 0)
        first, end = _place(start, size, 0, size - back), _place(stop, size, -back, size - back)
        count = ceil_div(first - end, -step) if back else ceil_div(end - first, step)
        windows[axis % len(shape)] = first, step, larger(count, 0)
    return _window(node, x, windows)


@converts_varying("Split")
def _split(node: Node) -> relax.Expr:
    x = _tensor(node)
    axis, count = node.attributes.get("axis", 0) % x.ty.ndim, node.output_count
    size = shape_of(x)[axis]
    even = [ceil_div(size, count)] * (count - 1)
    parts = sizes_in(node, 1, node.attributes.get("split", [*even, size - sum(even)]))
    starts = itertools.accumulate(parts, initial=0)
    pieces = [_window(node, x, {axis: (a, 1, n)}) for a, n in zip(starts, parts, strict=False)]
    return relax.Tuple(pieces)


@converts_varying("Tile")
def _tile(node: Node) -> relax.Expr:
    old, times = shape_of(x := _tensor(node)), sizes_in(node, 1)
    apart = op.reshape(x, [n for size in old for n in (1, size)])
    copies = op.broadcast_to(apart, [n for pair in zip(times, old, strict=True) for n in pair])
    return op.reshape(copies, [a * b for a, b in zip(times, old, strict=True)])


@converts_varying("Pad")
def _pad(node: Node) -> relax.Expr:
    x, mode = _tensor(node), node.attributes.get("mode", b"constant")
    amounts = sizes_in(node, 1, node.attributes.get("pads"))
    axes = [axis % x.ty.ndim for axis in sizes_in(node, 3, range(x.ty.ndim))]
    ends = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    pads = [list(ends.get(axis, (0, 0))) for axis in range(x.ty.ndim)]
    if mode != b"constant" and any(amount < 0 for pair in pads for amount in pair):
        raise Varies
    filler = node.optional(2)
    filler = constant_like(x, node.attributes.get("value", 0)) if filler is None else filler

    def pad(data: te.Tensor, fill: te.Tensor, amounts: list[Any]) -> te.Tensor:
        def element(*i: Any) -> Any:
            at, inside = list(i), []
            for axis in (axis for axis, pair in enumerate(pads) if pair != [0, 0]):
                place, size = i[axis] - amounts[axis][0], data.shape[axis]
                at[axis] = _FOLDED_IN[mode](place, size)
                inside += [place >= 0, place < size] * (mode == b"constant")
            outside = fill(*[0] * fill.ndim)
            return tirx.if_then_else(tirx.all(*inside), data(*at), outside) if inside else data(*at)

        sizes = zip(data.shape, amounts, strict=True)
        return te.compute([size + a + b for size, (a, b) in sizes], element, name="pad")

    return node.builder.call_te(pad, x, filler, [list(map(expression_of, pair)) for pair in pads])


def _reflected(place: Any, size: Any) -> Any:
    period = tirx.max(2 * (size - 1), 1)
    return tirx.min(place % period, period - place % period)


_FOLDED_IN: dict[bytes, Callable[[Any, Any], Any]] = {
    b"constant": lambda place, _: place,
    b"edge": lambda place, size: tirx.min(tirx.max(place, 0), size - 1),
    b"wrap": lambda place, size: place % size,
    b"reflect": _reflected,
}


@converts_varying("Squeeze")
def _squeeze(node: Node) -> relax.Expr:
    x = _tensor(node)
    if node.optional(1) is None and "axes" not in node.attributes:
        return op.reshape(x, [size for size in shape_of(x) if size > 1])
    return op.squeeze(x, sizes_in(node, 1, node.attributes.get("axes")))


def _window(node: Node, x: relax.Expr, windows: dict[int, tuple[Extent, int, Extent]]) -> Any:
    """By axis: the first index, the step and the count."""
    whole = [(0, 1, size) for size in shape_of(x)]
    wanted = [windows.get(axis, own) for axis, own in enumerate(whole)]
    if wanted == whole:
        return x

    def strided_slice(data: te.Tensor, axes: list[Any]) -> te.Tensor:
        def element(*i: Any) -> Any:
            return data(*(first + n * step for n, (first, step, _) in zip(i, axes, strict=True)))

        return te.compute([count for *_, count in axes], element, name="slice")

    return node.builder.emit_te(strided_slice, x, [list(map(expression_of, w)) for w in wanted])


def _place(index: Extent, size: Extent, least: Extent, most: Extent) -> Extent:
    if not varies([index]) and abs(index) >= _ENDLESS:
        return most if index > 0 else least
    return smaller(larger(index if index >= 0 else index + size, least), most)


def _tensor(node: Node) -> relax.Expr:
    value = node.inputs[0]
    return value.expression if isinstance(value, Counts) else value


def sizes_in(node: Node, position: int, default: Any = None) -> list[Extent]:
    if (value := node.optional(position)) is None:
        return list(default)
    if isinstance(value, Counts):
        return list(value.array.flat)
    if (known := constant_of(value)) is None:
        raise DependsOnData("its output's shape", "data, or on a size in a way that is no formula")
    if known.dtype.kind == "f" and (known != np.trunc(known)).any():
        raise Varies
    return [int(x) for x in known.flat]
