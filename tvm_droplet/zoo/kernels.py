"""The built-in kernels. Each is a function of its sizes: ``matmul:m=512,n=512``."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx
from tvm.tirx import PrimFunc

from ..errors import InputError, suggest

KERNELS: dict[str, Callable[..., PrimFunc]] = {}


def make_kernel(spec: str) -> PrimFunc:
    name, _, settings = spec.partition(":")
    defaults = default_sizes(name)
    sizes = {}
    for setting in filter(None, settings.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in defaults:
            raise InputError(
                f"{name} has no size '{key}' (it has {', '.join(defaults)}){suggest(key, defaults)}"
            )
        if not (value.isdecimal() and len(value) < 10 and int(value) > 0):
            raise InputError(f"size '{key}' of {name} must be from 1 to 999999999, not '{value}'")
        sizes[key] = int(value)
    return KERNELS[name](**sizes)


def default_sizes(name: str) -> dict[str, int]:
    return {key: p.default for key, p in inspect.signature(KERNELS[name]).parameters.items()}


def _kernel(function: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    KERNELS[function.__name__] = function
    return function


@_kernel
def matmul(m: int = 1000, k: int = 800, n: int = 700) -> PrimFunc:
    """An m x k matrix times a k x n matrix."""
    a, b = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    return te.create_prim_func([a, b, _product(a, b)])


@_kernel
def dense(m: int = 16, k: int = 1024, n: int = 1024) -> PrimFunc:
    """A fully connected layer with bias, on a small batch."""
    x, weight = te.placeholder((m, k), name="X"), te.placeholder((k, n), name="W")
    bias, product = te.placeholder((n,), name="bias"), _product(x, weight)
    out = te.compute((m, n), lambda i, j: product[i, j] + bias[j], name="Y")
    return te.create_prim_func([x, weight, bias, out])


@_kernel
def batch_matmul(batch: int = 12, m: int = 128, k: int = 128, n: int = 64) -> PrimFunc:
    """Attention weights times values, for each head."""
    a, b = te.placeholder((batch, m, k), name="A"), te.placeholder((batch, k, n), name="B")
    r = te.reduce_axis((0, k), "k")
    out = te.compute((batch, m, n), lambda h, i, j: te.sum(a[h, i, r] * b[h, r, j], r), name="C")
    return te.create_prim_func([a, b, out])


@_kernel
def conv2d(
    batch: int = 1,
    channels: int = 128,
    size: int = 28,
    filters: int = 128,
    window: int = 3,
    stride: int = 1,
) -> PrimFunc:
    """A convolution in NCHW with same padding."""
    return te.create_prim_func(_conv2d(batch, channels, size, filters, window, stride))


@_kernel
@functools.wraps(conv2d, assigned=())  # for the sizes
def conv2d_relu(**sizes: int) -> PrimFunc:
    """A convolution in NCHW with same padding, then relu."""
    x, weight, conv = _conv2d(**default_sizes("conv2d") | sizes)
    out = te.compute(conv.shape, lambda n, f, y, z: te.max(conv[n, f, y, z], 0.0), name="relu")
    return te.create_prim_func([x, weight, out])


@_kernel
def conv2d_nhwc(
    batch: int = 1,
    channels: int = 512,
    size: int = 7,
    filters: int = 512,
    window: int = 3,
    stride: int = 1,
) -> PrimFunc:
    """A convolution in NHWC with same padding."""
    image = te.placeholder((batch, size, size, channels), name="X")
    weight = te.placeholder((window, window, channels, filters), name="W")
    padded, side = _pad(image, (1, 2), window), math.ceil(size / stride)
    (dy, dx), c = _window(window), te.reduce_axis((0, channels), "c")
    out = te.compute(
        (batch, side, side, filters),
        lambda n, y, x, f: te.sum(
            padded[n, y * stride + dy, x * stride + dx, c] * weight[dy, dx, c, f], [dy, dx, c]
        ),
        name="conv",
    )
    return te.create_prim_func([image, weight, out])


@_kernel
def depthwise(
    batch: int = 1, channels: int = 84, size: int = 83, window: int = 5, stride: int = 2
) -> PrimFunc:
    """A depthwise convolution in NCHW with same padding."""
    image = te.placeholder((batch, channels, size, size), name="X")
    weight = te.placeholder((channels, window, window), name="W")
    padded, side, (dy, dx) = _pad(image, (2, 3), window), math.ceil(size / stride), _window(window)
    out = te.compute(
        (batch, channels, side, side),
        lambda n, c, y, x: te.sum(
            padded[n, c, y * stride + dy, x * stride + dx] * weight[c, dy, dx], [dy, dx]
        ),
        name="conv",
    )
    return te.create_prim_func([image, weight, out])


@_kernel
def avg_pool(
    batch: int = 1, channels: int = 168, size: int = 83, window: int = 1, stride: int = 2
) -> PrimFunc:
    """Average pooling in NCHW, without padding."""
    image = te.placeholder((batch, channels, size, size), name="X")
    side, (dy, dx) = _inner(size, window - 1, stride), _window(window)
    total = te.compute(
        (batch, channels, side, side),
        lambda n, c, y, x: te.sum(image[n, c, y * stride + dy, x * stride + dx], [dy, dx]),
        name="total",
    )
    out = te.compute(total.shape, lambda n, c, y, x: total[n, c, y, x] / window**2, name="mean")
    return te.create_prim_func([image, out])


@_kernel
def reduce(batch: int = 128, rows: int = 512, columns: int = 1024) -> PrimFunc:
    """A sum over the last axis."""
    x, r = te.placeholder((batch, rows, columns), name="X"), te.reduce_axis((0, columns), "k")
    out = te.compute((batch, rows), lambda b, i: te.sum(x[b, i, r], r), name="total")
    return te.create_prim_func([x, out])


@_kernel
def relu(rows: int = 4096, columns: int = 4096) -> PrimFunc:
    """The larger of each element and zero."""
    x = te.placeholder((rows, columns), name="X")
    return te.create_prim_func(
        [x, te.compute(x.shape, lambda i, j: te.max(x[i, j], 0.0), name="relu")]
    )


@_kernel
def softmax(rows: int = 1536, columns: int = 128) -> PrimFunc:
    """A softmax over each row."""
    x = te.placeholder((rows, columns), name="X")
    peak = _per_row(x, te.max, lambda value: value, "peak")
    power = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]), name="power")
    total = _per_row(power, te.sum, lambda value: value, "total")
    return te.create_prim_func(
        [x, te.compute(x.shape, lambda i, j: power[i, j] / total[i], name="Y")]
    )


@_kernel
def layer_norm(rows: int = 512, columns: int = 768) -> PrimFunc:
    """Layer normalisation of each row, with scale and shift."""
    x = te.placeholder((rows, columns), name="X")
    scale, shift = (te.placeholder((columns,), name=name) for name in ("scale", "shift"))
    total = _per_row(x, te.sum, lambda value: value, "total")
    squares = _per_row(x, te.sum, lambda value: value * value, "squares")

    def normalised(i: Any, j: Any) -> Any:
        mean = total[i] * (1 / columns)
        variance = squares[i] * (1 / columns) - mean * mean
        return (x[i, j] - mean) * te.rsqrt(variance + 1e-5) * scale[j] + shift[j]

    return te.create_prim_func([x, scale, shift, te.compute(x.shape, normalised, name="Y")])


@_kernel
def stencil(size: int = 1028, radius: int = 2) -> PrimFunc:
    """A weighted square stencil on the interior of a grid."""
    window, side = 2 * radius + 1, _inner(size, 2 * radius)
    grid, weight = (
        te.placeholder((size, size), name="X"),
        te.placeholder((window, window), name="W"),
    )
    dy, dx = _window(window)
    out = te.compute(
        (side, side), lambda y, x: te.sum(grid[y + dy, x + dx] * weight[dy, dx], [dy, dx]), name="Y"
    )
    return te.create_prim_func([grid, weight, out])


@_kernel
def blur(height: int = 1084, width: int = 1924, window: int = 5) -> PrimFunc:
    """A box blur of an image, along the rows and then the columns."""
    image, (dy, dx) = te.placeholder((height, width), name="X"), _window(window)
    rows, columns = _inner(height, window - 1), _inner(width, window - 1)
    across = te.compute((height, columns), lambda y, x: te.sum(image[y, x + dx], dx), name="across")
    out = te.compute(
        (rows, columns), lambda y, x: te.sum(across[y + dy, x] * (1 / window**2), dy), name="Y"
    )
    return te.create_prim_func([image, out])


def _product(a: Any, b: Any) -> Any:
    r = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, r] * b[r, j], r), name="C")


def _conv2d(
    batch: int, channels: int, size: int, filters: int, window: int, stride: int
) -> list[Any]:
    image = te.placeholder((batch, channels, size, size), name="X")
    weight = te.placeholder((filters, channels, window, window), name="W")
    padded, side = _pad(image, (2, 3), window), math.ceil(size / stride)
    c, (dy, dx) = te.reduce_axis((0, channels), "c"), _window(window)
    out = te.compute(
        (batch, filters, side, side),
        lambda n, f, y, x: te.sum(
            padded[n, c, y * stride + dy, x * stride + dx] * weight[f, c, dy, dx], [c, dy, dx]
        ),
        name="conv",
    )
    return [image, weight, out]


def _window(size: int) -> list[Any]:
    return [te.reduce_axis((0, size), name) for name in ("dy", "dx")]


def _inner(size: int, margin: int, stride: int = 1) -> int:
    if size <= margin:
        raise InputError(f"a window of {margin + 1} does not fit in a size of {size}")
    return math.ceil((size - margin) / stride)


def _per_row(x: Any, reducer: Any, term: Callable[[Any], Any], name: str) -> Any:
    r = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute((x.shape[0],), lambda i: reducer(term(x[i, r]), axis=r), name=name)


def _pad(image: Any, axes: tuple[int, int], window: int) -> Any:
    if window == 1:
        return image
    before = (window - 1) // 2

    def element(*at: Any) -> Any:
        source = [index - before if axis in axes else index for axis, index in enumerate(at)]
        inside = [tirx.all(source[axis] >= 0, source[axis] < image.shape[axis]) for axis in axes]
        return tirx.if_then_else(tirx.all(*inside), image(*source), 0.0)

    shape = [n + window - 1 if axis in axes else n for axis, n in enumerate(image.shape)]
    return te.compute(shape, element, name="padded")
