"""The built-in kernels. Each is a function of its sizes: ``matmul:m=512,n=512``."""

import math
from collections.abc import Callable

from tvm import te, tirx
from tvm.tirx import PrimFunc

from ..errors import InputError, suggest

_Maker = Callable[..., PrimFunc]
KERNELS: dict[str, _Maker] = {}
DEFAULT_SIZES: dict[str, dict[str, int]] = {}


def make_kernel(spec: str) -> PrimFunc:
    name, _, settings = spec.partition(":")
    sizes = dict(DEFAULT_SIZES[name])
    for setting in filter(None, settings.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in sizes:
            raise InputError(
                f"{name} has no size '{key}' (it has {', '.join(sizes)}){suggest(key, sizes)}"
            )
        if not (value.isdecimal() and len(value) < 10 and int(value) > 0):
            raise InputError(f"size '{key}' of {name} must be from 1 to 999999999, not '{value}'")
        sizes[key] = int(value)
    return KERNELS[name](**sizes)


def _kernel(**sizes: int) -> Callable[[_Maker], _Maker]:
    def register(function: _Maker) -> _Maker:
        KERNELS[function.__name__], DEFAULT_SIZES[function.__name__] = function, sizes
        return function

    return register


@_kernel(m=1000, k=800, n=700)
def matmul(m: int, k: int, n: int) -> PrimFunc:
    """An m x k matrix times a k x n matrix."""
    a, b = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    return te.create_prim_func([a, b, _product(a, b)])


@_kernel(m=16, k=1024, n=1024)
def dense(m: int, k: int, n: int) -> PrimFunc:
    """A fully connected layer with bias, on a small batch."""
    x, weight = te.placeholder((m, k), name="X"), te.placeholder((k, n), name="W")
    bias, product = te.placeholder((n,), name="bias"), _product(x, weight)
    out = te.compute((m, n), lambda i, j: product[i, j] + bias[j], name="Y")
    return te.create_prim_func([x, weight, bias, out])


@_kernel(batch=12, m=128, k=128, n=64)
def batch_matmul(batch: int, m: int, k: int, n: int) -> PrimFunc:
    """Attention weights times values, for each head."""
    a, b = te.placeholder((batch, m, k), name="A"), te.placeholder((batch, k, n), name="B")
    r = te.reduce_axis((0, k), "k")
    out = te.compute((batch, m, n), lambda h, i, j: te.sum(a[h, i, r] * b[h, r, j], r), name="C")
    return te.create_prim_func([a, b, out])


_CONV2D = {"batch": 1, "channels": 128, "size": 28, "filters": 128, "window": 3, "stride": 1}


@_kernel(**_CONV2D)
def conv2d(**sizes: int) -> PrimFunc:
    """A convolution in NCHW with same padding."""
    return te.create_prim_func(_conv2d(False, **sizes))


@_kernel(**_CONV2D)
def conv2d_relu(**sizes: int) -> PrimFunc:
    """A convolution in NCHW with same padding, then relu."""
    x, weight, conv = _conv2d(False, **sizes)
    out = te.compute(conv.shape, lambda n, f, y, z: te.max(conv[n, f, y, z], 0.0), name="relu")
    return te.create_prim_func([x, weight, out])


@_kernel(**_CONV2D | {"channels": 512, "size": 7, "filters": 512})
def conv2d_nhwc(**sizes: int) -> PrimFunc:
    """A convolution in NHWC with same padding."""
    return te.create_prim_func(_conv2d(True, **sizes))


@_kernel(batch=1, channels=84, size=83, window=5, stride=2)
def depthwise(batch: int, channels: int, size: int, window: int, stride: int) -> PrimFunc:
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


@_kernel(batch=1, channels=168, size=83, window=1, stride=2)
def avg_pool(batch: int, channels: int, size: int, window: int, stride: int) -> PrimFunc:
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


@_kernel(batch=128, rows=512, columns=1024)
def reduce(batch: int, rows: int, columns: int) -> PrimFunc:
    """A sum over the last axis."""
    x, r = te.placeholder((batch, rows, columns), name="X"), te.reduce_axis((0, columns), "k")
    out = te.compute((batch, rows), lambda b, i: te.sum(x[b, i, r], r), name="total")
    return te.create_prim_func([x, out])


@_kernel(rows=4096, columns=4096)
def relu(rows: int, columns: int) -> PrimFunc:
    """The larger of each element and zero."""
    x = te.placeholder((rows, columns), name="X")
    return te.create_prim_func(
        [x, te.compute(x.shape, lambda i, j: te.max(x[i, j], 0.0), name="relu")]
    )


@_kernel(rows=1536, columns=128)
def softmax(rows: int, columns: int) -> PrimFunc:
    """A softmax over each row."""
    x = te.placeholder((rows, columns), name="X")
    peak = _per_row(x, te.max, lambda value: value, "peak")
    power = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]), name="power")
    total = _per_row(power, te.sum, lambda value: value, "total")
    return te.create_prim_func(
        [x, te.compute(x.shape, lambda i, j: power[i, j] / total[i], name="Y")]
    )


@_kernel(rows=512, columns=768)
def layer_norm(rows: int, columns: int) -> PrimFunc:
    """Layer normalisation of each row, with scale and shift."""
    x = te.placeholder((rows, columns), name="X")
    scale, shift = (te.placeholder((columns,), name=name) for name in ("scale", "shift"))
    total = _per_row(x, te.sum, lambda value: value, "total")
    squares = _per_row(x, te.sum, lambda value: value * value, "squares")

    def normalised(i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
        mean = total[i] * (1 / columns)
        variance = squares[i] * (1 / columns) - mean * mean
        return (x[i, j] - mean) * te.rsqrt(variance + 1e-5) * scale[j] + shift[j]

    return te.create_prim_func([x, scale, shift, te.compute(x.shape, normalised, name="Y")])


@_kernel(size=1028, radius=2)
def stencil(size: int, radius: int) -> PrimFunc:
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


@_kernel(height=1084, width=1924, window=5)
def blur(height: int, width: int, window: int) -> PrimFunc:
    """A box blur of an image, along the rows and then the columns."""
    image, (dy, dx) = te.placeholder((height, width), name="X"), _window(window)
    rows, columns = _inner(height, window - 1), _inner(width, window - 1)
    across = te.compute((height, columns), lambda y, x: te.sum(image[y, x + dx], dx), name="across")
    out = te.compute(
        (rows, columns), lambda y, x: te.sum(across[y + dy, x] * (1 / window**2), dy), name="Y"
    )
    return te.create_prim_func([image, out])


def _product(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    r = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, r] * b[r, j], r), name="C")


def _conv2d(
    nhwc: bool, batch: int, channels: int, size: int, filters: int, window: int, stride: int
) -> list[te.Tensor]:
    def laid_out(n: tirx.Expr, c: tirx.Expr, y: tirx.Expr, x: tirx.Expr) -> tuple[tirx.Expr, ...]:
        return (n, y, x, c) if nhwc else (n, c, y, x)

    def total(n: tirx.Expr, f: tirx.Expr, y: tirx.Expr, x: tirx.Expr) -> tirx.Expr:
        pixel = padded[laid_out(n, c, y * stride + dy, x * stride + dx)]
        axes = [dy, dx, c] if nhwc else [c, dy, dx]
        return te.sum(pixel * (weight(*axes, f) if nhwc else weight(f, *axes)), axes)

    image = te.placeholder(laid_out(batch, channels, size, size), name="X")
    shape = (window, window, channels, filters) if nhwc else (filters, channels, window, window)
    weight, side = te.placeholder(shape, name="W"), math.ceil(size / stride)
    padded = _pad(image, (1, 2) if nhwc else (2, 3), window)
    c, (dy, dx) = te.reduce_axis((0, channels), "c"), _window(window)
    element = (lambda n, y, x, f: total(n, f, y, x)) if nhwc else total
    return [image, weight, te.compute(laid_out(batch, filters, side, side), element, name="conv")]


def _window(size: int) -> list[tirx.IterVar]:
    return [te.reduce_axis((0, size), name) for name in ("dy", "dx")]


def _inner(size: int, margin: int, stride: int = 1) -> int:
    if size <= margin:
        raise InputError(f"a window of {margin + 1} does not fit in a size of {size}")
    return math.ceil((size - margin) / stride)


def _per_row(
    x: te.Tensor,
    reducer: Callable[..., tirx.Expr],
    term: Callable[[tirx.Expr], tirx.Expr],
    name: str,
) -> te.Tensor:
    r = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute((x.shape[0],), lambda i: reducer(term(x[i, r]), axis=r), name=name)


def _pad(image: te.Tensor, axes: tuple[int, int], window: int) -> te.Tensor:
    if window == 1:
        return image
    before = (window - 1) // 2

    def element(*at: tirx.Expr) -> tirx.Expr:
        source = [index - before if axis in axes else index for axis, index in enumerate(at)]
        inside = [tirx.all(source[axis] >= 0, source[axis] < image.shape[axis]) for axis in axes]
        return tirx.if_then_else(tirx.all(*inside), image(*source), 0.0)

    shape = [n + window - 1 if axis in axes else n for axis, n in enumerate(image.shape)]
    return te.compute(shape, element, name="padded")
