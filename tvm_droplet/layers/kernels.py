"""Convolutions, matmuls and pooling in TE, with the roles that the templates look for."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te

from ..loops.formulas import role

WIDEST_WINDOW = 15  # a row of it is written out


class Sliding(NamedTuple):
    """A window over an image that is padded already."""

    shape: Sequence[int]  # of the result, with its channels last
    window: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]

    def axes(self) -> list[Any]:
        return [te.reduce_axis((0, n), name) for n, name in zip(self.window, "yx", strict=True)]

    def pixel(self, at: Sequence[Any], offsets: Sequence[Any]) -> list[Any]:
        steps = zip(at, self.strides, offsets, self.dilation, strict=True)
        return [i * stride + offset * gap for i, stride, offset, gap in steps]

    def reach(self) -> list[int]:
        """The rows and columns that it reads."""
        ends = self.pixel([n - 1 for n in self.shape[1:3]], [n - 1 for n in self.window])
        return [end + 1 for end in ends]


def dense(columns: int, x: te.Tensor, strips: te.Tensor) -> te.Tensor:
    k, lanes = te.reduce_axis((0, x.shape[-1]), "k"), strips.shape[-1]

    def element(*i: Any) -> Any:
        return te.sum(x(*i[:-1], k) * strips(i[-1] // lanes, k, i[-1] % lanes), k)

    return te.compute([*x.shape[:-1], columns], element, **role("product"))


def convolution(sliding: Sliding, is_planar: bool, x: te.Tensor, strips: te.Tensor) -> te.Tensor:
    """A planar image has its channels first, and its weights too."""
    window, lanes = sliding.axes(), strips.shape[-1]
    channel = te.reduce_axis((0, x.shape[1 if is_planar else 3]), "k")
    steps = [channel, *window] if is_planar else [*window, channel]

    def element(n: Any, i: Any, j: Any, f: Any) -> Any:
        pixel = sliding.pixel((i, j), window)
        value = x(n, channel, *pixel) if is_planar else x(n, *pixel, channel)
        return te.sum(value * strips(f // lanes, *steps, f % lanes), steps)

    return te.compute(sliding.shape, element, **role("product"))


def depthwise(sliding: Sliding, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
    return _over_window(
        sliding, x, te.sum, lambda value, at: value.astype("float32") * weights(*at)
    )


def max_pool(sliding: Sliding, x: te.Tensor) -> te.Tensor:
    return _over_window(sliding, x, te.max, lambda value, _: value)


def mean_pool(sliding: Sliding, x: te.Tensor) -> te.Tensor:
    total = _over_window(sliding, x, te.sum, lambda value, _: value)
    count = math.prod(sliding.window)
    if count.bit_count() == 1:  # only then is a product with its inverse rounded as the quotient is
        return te.compute(total.shape, lambda *i: total(*i) * (1 / count), name="mean")
    return te.compute(total.shape, lambda *i: total(*i) / float(count), name="mean")


def _over_window(sliding: Sliding, x: te.Tensor, combine: Any, term: Callable) -> te.Tensor:
    window = sliding.axes()

    def element(n: Any, i: Any, j: Any, c: Any) -> Any:
        return combine(term(x(n, *sliding.pixel((i, j), window), c), (*window, c)), window)

    return te.compute(sliding.shape, element, **role("window"))
