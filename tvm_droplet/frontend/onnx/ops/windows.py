"""Convolutions and pooling, with the padding spelt out, for TVM gets it wrong."""

import math
import operator
from collections.abc import Sequence

from tvm import relax, te, tirx

from ....shapes.sizes import ceil_div
from .node import Node, converts, shape_of


def _window(node: Node) -> tuple[list[int], list[int]]:
    """The extents that a sliding window covers, and its strides."""
    kernel = node.attributes.get("kernel_shape") or shape_of(node.inputs[1])[2:]
    dilations = node.attributes.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    return spans, list(node.attributes.get("strides", [1] * len(kernel)))


def _halved(totals: Sequence[int], *, more_at_end: bool) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if more_at_end else more + less


def _pads(node: Node) -> list[int]:
    """The padding at the start of each spatial axis, and then at its end."""
    mode, sizes = node.attributes.get("auto_pad", b"NOTSET"), shape_of(node.inputs[0])[2:]
    if not mode.startswith(b"SAME"):
        return list(node.attributes.get("pads", [0] * 2 * len(sizes)))
    totals = [
        max(int((ceil_div(size, stride) - 1) * stride + span - size), 0)
        for size, span, stride in zip(sizes, *_window(node), strict=True)
    ]
    return _halved(totals, more_at_end=mode == b"SAME_UPPER")


def _with_pads(node: Node, pads: list[int]) -> relax.Expr:
    attributes = {k: v for k, v in node.attributes.items() if k not in ("auto_pad", "output_shape")}
    return node.stock(node.inputs, attributes | {"pads": pads})


@converts("MaxPool")
def _max_pool(node: Node) -> relax.Expr:
    pads = _pads(node)
    if node.output_count == 1:
        return _with_pads(node, pads)
    maxima = node.builder.emit(_with_pads(node, pads))
    kernel, sizes = node.attributes["kernel_shape"], shape_of(node.inputs[0])[2:]
    dilations, strides = node.attributes.get("dilations", [1] * len(kernel)), _window(node)[1]
    steps = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]

    def indices(x: te.Tensor, best: te.Tensor) -> te.Tensor:
        window = [te.reduce_axis((0, size), name="k") for size in kernel]

        def first_match(n: tirx.Var, c: tirx.Var, *place: tirx.Var) -> tirx.Expr:
            axes = zip(place, strides, window, dilations, pads, strict=False)
            at = [i * stride + k * gap - pad for i, stride, k, gap, pad in axes]
            inside = tirx.all(*(tirx.all(i >= 0, i < s) for i, s in zip(at, sizes, strict=True)))
            flat = (n * x.shape[1] + c) * math.prod(sizes) + sum(map(operator.mul, at, steps))
            none = tirx.max_value("int64")
            value = x(n, c, *at)
            is_maximum = value == best(n, c, *place)
            if "float" in str(x.dtype):  # the maximum of a window with a NaN is NaN
                is_maximum = tirx.any(is_maximum, tirx.isnan(value))
            found = tirx.if_then_else(is_maximum, flat, none)
            return te.min(tirx.if_then_else(inside, found, none), axis=window)

        return te.compute(best.shape, lambda *i: first_match(*i), name="indices")

    def by_columns(found: te.Tensor) -> te.Tensor:
        """Of equal values, it is still the first by rows that counts."""

        def place(flat: tirx.Expr) -> tirx.Expr:
            parts = (flat // steps[i] % n * math.prod(sizes[:i]) for i, n in enumerate(sizes))
            return sum(parts, flat - flat % math.prod(sizes))

        return te.compute(found.shape, lambda *i: place(found(*i)), name="by_columns")

    places = node.builder.emit_te(indices, node.inputs[0], maxima)
    if node.attributes.get("storage_order"):
        places = node.builder.emit_te(by_columns, places)
    return relax.Tuple([maxima, places])


@converts("AveragePool", "Conv")
def _padded(node: Node) -> relax.Expr:
    given = node.attributes
    dilated = max(given.get("dilations", [1])) > 1
    if dilated and given.get("ceil_mode") and given.get("count_include_pad"):
        raise ValueError(
            "ONNX Runtime and ONNX's own tests disagree on dilations with both ceil_mode and "
            "count_include_pad"
        )
    return _with_pads(node, _pads(node))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> relax.Expr:
    if "output_shape" not in node.attributes:
        return node.stock(node.inputs, node.attributes)
    sizes = shape_of(node.inputs[0])[2:]
    extra = node.attributes.get("output_padding", [0] * len(sizes))
    wanted = node.attributes["output_shape"][-len(sizes) :]
    totals = [
        (size - 1) * stride + span + more - goal
        for size, span, stride, more, goal in zip(sizes, *_window(node), extra, wanted, strict=True)
    ]
    # An output larger than the windows reach is filled up at its end.
    node.attributes["output_padding"] = [m - min(t, 0) for m, t in zip(extra, totals, strict=True)]
    more_at_end = node.attributes.get("auto_pad") == b"SAME_UPPER"
    return _with_pads(node, _halved([max(total, 0) for total in totals], more_at_end=more_at_end))
