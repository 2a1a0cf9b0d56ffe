"""Kernels that are not from neural networks."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import te
from tvm.tirx import Expr, PrimFunc


def heat(size: int) -> PrimFunc:
    """One step of the heat equation in a cube."""
    grid = te.placeholder((size,) * 3, name="grid")

    def stepped(z: Expr, y: Expr, x: Expr) -> Expr:
        z, y, x = z + 1, y + 1, x + 1
        around = sum(grid[z + d, y, x] + grid[z, y + d, x] + grid[z, y, x + d] for d in (-1, 1))
        return 0.4 * grid[z, y, x] + 0.1 * around

    return te.create_prim_func([grid, te.compute((size - 2,) * 3, stepped, name="stepped")])


def sobel(height: int, width: int) -> PrimFunc:
    image = te.placeholder((height, width), name="image")
    across, down = _gradients(image)
    edges = te.compute(
        down.shape, lambda y, x: te.sqrt(squared(across[y, x]) + squared(down[y, x])), name="edges"
    )
    return te.create_prim_func([image, edges])


def harris(height: int, width: int) -> PrimFunc:
    image = te.placeholder((height, width), name="image")
    (across, down), shape = _gradients(image), (height - 4, width - 4)

    def moment(a: te.Tensor, b: te.Tensor, name: str) -> te.Tensor:
        i, j = te.reduce_axis((0, 3), "i"), te.reduce_axis((0, 3), "j")
        return te.compute(
            shape, lambda y, x: te.sum(a[y + i, x + j] * b[y + i, x + j], [i, j]), name=name
        )

    xx, xy, yy = moment(across, across, "xx"), moment(across, down, "xy"), moment(down, down, "yy")

    def response(*at: Expr) -> Expr:
        return xx[at] * yy[at] - squared(xy[at]) - 0.04 * squared(xx[at] + yy[at])

    return te.create_prim_func([image, te.compute(shape, response, name="response")])


def squared(value: Expr) -> Expr:
    return value * value


def distances(queries: int, points: int, depth: int, term: Callable[[Expr], Expr]) -> PrimFunc:
    a, b = te.placeholder((queries, depth), name="A"), te.placeholder((points, depth), name="B")
    k, term = te.reduce_axis((0, depth), "k"), te.abs if term is abs else term
    out = te.compute((queries, points), lambda i, j: te.sum(term(a[i, k] - b[j, k]), k), name="D")
    return te.create_prim_func([a, b, out])


def density(places: int, samples: int) -> PrimFunc:
    """A Gaussian kernel density estimate."""
    x, sample = te.placeholder((places,), name="X"), te.placeholder((samples,), name="samples")
    k = te.reduce_axis((0, samples), "k")
    out = te.compute(x.shape, lambda i: te.sum(te.exp(-squared(x[i] - sample[k])), k), name="P")
    return te.create_prim_func([x, sample, out])


def einsum(formula: str, **sizes: int) -> PrimFunc:
    left, result = formula.split("->")
    operands = {
        term: te.placeholder([sizes[letter] for letter in term], name=term)
        for term in left.split(",")
    }
    summed = {k: te.reduce_axis((0, n), k) for k, n in sizes.items() if k not in result}

    def element(*at: Expr) -> Expr:
        index = summed | dict(zip(result, at, strict=True))
        first, *others = (tensor(*map(index.get, term)) for term, tensor in operands.items())
        return te.sum(math.prod(others, start=first), list(summed.values()))

    out = te.compute([sizes[letter] for letter in result], element, name="total")
    return te.create_prim_func([*operands.values(), out])


def min_plus(nodes: int) -> PrimFunc:
    """The shortest paths of two steps."""
    a, b = (te.placeholder((nodes, nodes), "int32", name=name) for name in "AB")
    k = te.reduce_axis((0, nodes), "k")
    out = te.compute(a.shape, lambda i, j: te.min(a[i, k] + b[k, j], k), name="paths")
    return te.create_prim_func([a, b, out])


def block_matching(height: int, width: int, block: int, shifts: int) -> PrimFunc:
    """Sums of absolute differences between two frames of bytes, at each horizontal shift."""
    now = te.placeholder((height, width), "uint8", name="now")
    before = te.placeholder((height, width + shifts), "uint8", name="before")
    i, j = te.reduce_axis((0, block), "i"), te.reduce_axis((0, block), "j")

    def cost(row: Expr, column: Expr, shift: Expr) -> Expr:
        y, x = row * block + i, column * block + j
        a, b = now[y, x].astype("int32"), before[y, x + shift].astype("int32")
        return te.sum(te.max(a, b) - te.min(a, b), [i, j])

    shape = height // block, width // block, shifts
    return te.create_prim_func([now, before, te.compute(shape, cost, name="cost")])


def fir(length: int, taps: int) -> PrimFunc:
    """A filter on 16-bit samples, with 32-bit sums."""
    signal = te.placeholder((length + taps - 1,), "int16", name="signal")
    weight, k = te.placeholder((taps,), "int16", name="taps"), te.reduce_axis((0, taps), "k")
    out = te.compute(
        (length,),
        lambda i: te.sum(signal[i + k].astype("int32") * weight[k].astype("int32"), k),
        name="filtered",
    )
    return te.create_prim_func([signal, weight, out])


def _gradients(image: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    shape, weights = [n - 2 for n in image.shape], list(enumerate((1.0, 2.0, 1.0)))

    def across(y: Expr, x: Expr) -> Expr:
        return sum(w * (image[y + i, x + 2] - image[y + i, x]) for i, w in weights)

    def down(y: Expr, x: Expr) -> Expr:
        return sum(w * (image[y + 2, x + i] - image[y, x + i]) for i, w in weights)

    return te.compute(shape, across, name="across"), te.compute(shape, down, name="down")
