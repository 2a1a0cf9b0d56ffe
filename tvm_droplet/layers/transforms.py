"""Winograd's convolution (Lavin and Gray, 2016) in TE, and its weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from ..cpu.packing import in_strips
from ..loops.code import shape_of, unravelled
from ..loops.formulas import role
from ..shapes.sizes import ceil_div
from .kernels import Sliding
from .templates.winograd_matrices import WINDOW, weighted_sum, winograd


def squares(shape: Sequence[int], side: int) -> list[int]:
    """How many cover an image with its channels last, along each axis."""
    return [shape[0], *(ceil_div(size, side) for size in shape[1:3])]


def suits_winograd(sliding: Sliding, weights: np.ndarray, lanes: int) -> bool:
    *window, channels, filters = weights.shape
    is_plain = window == [WINDOW, WINDOW] and {*sliding.strides, *sliding.dilation} == {1}
    # The transform would spread a weight that is not finite over its whole window.
    return is_plain and channels % lanes == filters % lanes == 0 and np.isfinite(weights).all()


def winograd_reach(shape: Sequence[int], side: int) -> list[int]:
    """The height and width of the padded image that the squares read."""
    return [count * side + WINDOW - 1 for count in squares(shape, side)[1:]]


def winograd_planes(weights: np.ndarray, side: int) -> np.ndarray:
    matrix = winograd(side).weights
    both_sides = np.kron(matrix, matrix).astype(weights.dtype)
    return np.tensordot(both_sides, weights.reshape(WINDOW**2, *weights.shape[2:]), 1)


def winograd_weights(weights: np.ndarray, side: int, lanes: int) -> np.ndarray:
    return in_strips(winograd_planes(weights, side), lanes, planes=1)


def winograd_convolution(
    shape: Sequence[int], side: int, image: te.Tensor, strips: te.Tensor
) -> te.Tensor:
    span, grid, matrices = side + WINDOW - 1, squares(shape, side), winograd(side)
    count, channels = math.prod(grid), image.shape[-1]

    def down_the_columns(square: Any, j: Any, a: Any, c: Any) -> Any:
        n, y, x = unravelled(square, grid)
        return _row_times(matrices.image, a, lambda i: image(n, y * side + i, x * side + j, c))

    half = te.compute((count, span, span, channels), down_the_columns, **role("gathered"))
    operand = te.compute(
        (span * span, count, channels),
        lambda e, t, c: _row_times(matrices.image, e % span, lambda j: half(t, j, e // span, c)),
        name="transformed",
    )
    sums = _planes(operand, strips)
    back = te.compute(
        (*grid, span, side, shape[-1]),
        lambda n, y, x, b, i, f: _row_times(
            matrices.output, i, lambda a: sums(a * span + b, (n * grid[1] + y) * grid[2] + x, f)
        ),
        name="half_restored",
    )
    return te.compute(
        shape,
        lambda n, y, x, f: _row_times(
            matrices.output, x % side, lambda b: back(n, y // side, x // side, b, y % side, f)
        ),
        **role("winograd"),
    )


def _planes(operand: te.Tensor, strips: te.Tensor) -> te.Tensor:
    depth, (_, count, steps, length) = int(operand.shape[-1]), shape_of(strips)
    k, group = te.reduce_axis((0, depth), "k"), depth // steps
    lanes, dtype = length // group, "int32" if group > 1 else "float32"

    def element(e: Any, row: Any, f: Any) -> Any:
        at = (k // group, f % lanes * group + k % group) if group > 1 else (k, f % lanes)
        weight = strips(e, f // lanes, *at)
        return te.sum(operand(e, row, k).astype(dtype) * weight.astype(dtype), k)

    return te.compute((*operand.shape[:-1], count * lanes), element, **role("planes"))


def _row_times(matrix: np.ndarray, row: Any, entry: Callable[[int], Any]) -> Any:
    vector = [entry(column) for column in range(matrix.shape[1])]
    value, *others = (weighted_sum(factors, vector) for factors in matrix)
    for number, other in enumerate(others, start=1):
        value = tirx.Select(row == number, other, value)
    return value
