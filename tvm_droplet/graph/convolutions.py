"""Relax's convolutions and poolings over one, two or three axes, and their layouts."""

from collections.abc import Sequence

from tvm import relax
from tvm.relax import op

from .patterns import Graph, array_of, sizes_of, whole_numbers
from .relax_graph import operator_of

#: The layouts of the images and of the filters with the channels last, by the number of axes.
LAYOUTS = {1: ("NWC", "WIO"), 2: ("NHWC", "HWIO"), 3: ("NDHWC", "DHWIO")}
CONVOLUTIONS = {f"nn.conv{rank}d": rank for rank in LAYOUTS}
TRANSPOSED = {f"nn.conv{rank}d_transpose": rank for rank in LAYOUTS}

_POOLINGS = {f"nn.{kind}_pool{rank}d": rank for kind in ("max", "avg") for rank in (2, 3)}
_LEAST_POOLED_CHANNELS = 16  # that fill a vector


def convolution(
    x: relax.Expr,
    filters: relax.Expr,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> relax.Expr:
    """With the channels last."""
    convolve = getattr(op.nn, f"conv{len(strides)}d")
    return convolve(x, filters, strides, padding, dilation, groups, *LAYOUTS[len(strides)])


def has_channels_last(conv: relax.Call) -> bool:
    attrs, (images, filters) = conv.attrs, LAYOUTS[len(conv.attrs.strides)]
    return (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == (images, filters, images)


def is_pointwise(conv: relax.Call) -> bool:
    weights = conv.args[1]
    attrs, window = conv.attrs, (sizes_of(weights, str(weights.ty.dtype)) or [0] * 3)[:-2]
    steps = whole_numbers([*attrs.strides, attrs.groups, *window])
    return has_channels_last(conv) and set(steps) == {1} and not any(whole_numbers(attrs.padding))


def to_channels_last(rank: int) -> list[int]:
    """The axes of that transposition, for a tensor of this rank."""
    return [0, *range(2, rank), 1]


def depthwise_line_as_image(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """Only images have loops for windows over single channels."""
    if operator_of(call) != "nn.conv1d" or not has_channels_last(call):
        return None
    attrs, line, weights = call.attrs, sizes_of(call.args[0]), array_of(call.args[1])
    if not line or weights is None or weights.shape[1] > 1 or attrs.groups == 1:
        return None
    before, after = attrs.padding
    image = op.reshape(call.args[0], [line[0], 1, *line[1:]])
    settings = [1, *attrs.strides], [0, before, 0, after], [1, *attrs.dilation], attrs.groups
    result = convolution(image, op.expand_dims(call.args[1], 0), *settings)
    return op.reshape(result, whole_numbers(call.ty.shape))


def pool_with_channels_last(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """For one that follows no convolution. Vectors across the channels pay for both moves."""
    rank, shape = _POOLINGS.get(operator_of(call)), sizes_of(call)
    if not rank or not shape or not str(call.attrs.layout).startswith("NC"):
        return None
    if not isinstance(shape[1], int) or shape[1] < _LEAST_POOLED_CHANNELS:
        return None
    attrs, moved = call.attrs, op.permute_dims(call.args[0], to_channels_last(rank + 2))
    window = attrs.pool_size, attrs.strides, attrs.padding, attrs.dilation
    pool = getattr(op.nn, operator_of(call).removeprefix("nn."))
    pooled = pool(moved, *window, attrs.ceil_mode, attrs.count_include_pad, LAYOUTS[rank][0])
    return op.permute_dims(pooled, [0, rank + 1, *range(1, rank + 1)])
