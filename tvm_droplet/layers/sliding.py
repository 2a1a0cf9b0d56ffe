"""The geometry of a convolution or a pooling, whose images have their channels last."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax, te, tirx

from ..graph.convolutions import CONVOLUTIONS, has_channels_last
from ..graph.patterns import sizes_of
from ..graph.relax_graph import operator_of
from ..shapes.sizes import Extent


class Sliding(NamedTuple):
    shape: Sequence[Extent]  # of the result
    window: Sequence[Extent]
    strides: Sequence[int]
    dilation: Sequence[int]
    corner: Sequence[int]  # the padding before the image, on each of its axes
    groups: int = 1

    @staticmethod
    def of_convolution(call: relax.Call) -> "Sliding | None":
        """`None` for any other call."""
        if operator_of(call) not in CONVOLUTIONS or not has_channels_last(call):
            return None
        shapes = [sizes_of(value, str(call.ty.dtype)) for value in (call, *call.args)]
        shape, image, weights = shapes
        if not (shape and image and weights):
            return None
        attrs = call.attrs
        strides, dilation, padding = (
            list(map(int, x)) for x in (attrs.strides, attrs.dilation, attrs.padding)
        )
        corner = padding[: len(strides)]
        return Sliding(shape, weights[:-2], strides, dilation, corner, int(attrs.groups))

    @property
    def rank(self) -> int:
        """The number of axes along which the window slides."""
        return len(self.window)

    def axes(self) -> list[tirx.IterVar]:
        """To sum over the window."""
        names = "zyx"[-self.rank :]
        return [te.reduce_axis((0, n), name) for n, name in zip(self.window, names, strict=True)]

    def pixel(self, at: Sequence[tirx.Expr], offsets: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        """The place in the padded image, for a result and a place in its window."""
        steps = zip(at, self.strides, offsets, self.dilation, strict=True)
        return [i * stride + offset * gap for i, stride, offset, gap in steps]

    def reach(self) -> list[Extent]:
        """The extents of the padded image that it reads."""
        ends = self.pixel([n - 1 for n in self.shape[1:-1]], [n - 1 for n in self.window])
        return [end + 1 for end in ends]

    def border(self, first_axis: int = 1) -> tuple[list[int], list[Extent]]:
        """Where the image begins in the padded one, and the least shape of that."""
        start: list[int] = [0] * len(self.shape)
        least: list[Extent] = [0] * len(self.shape)
        start[first_axis : first_axis + self.rank] = self.corner
        least[first_axis : first_axis + self.rank] = self.reach()
        return start, least
