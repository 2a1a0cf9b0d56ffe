"""A 3x3 convolution as Winograd's minimal filtering (Lavin and Gray, 2016).

It takes three kernels: a transform of overlapping tiles of the image, a batched matmul with the
transformed weights, and the transform back.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from ..schedules.winograd import FROM_TILES, TO_TILES

WINDOW = 3
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)


@dataclass(frozen=True)
class Tiling:
    """An output of `shape` (NHWC), cut into squares of `side`."""

    shape: tuple[int, ...]
    side: int
    heights: range  # of the register tiles that suit the target

    @property
    def span(self) -> int:
        """The side of the input that a tile depends on."""
        return self.side + WINDOW - 1

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, height, width, _ = self.shape
        return batch, math.ceil(height / self.side), math.ceil(width / self.side)

    @property
    def rows(self) -> int:
        """The matmul's: one for each tile, and spare ones so that register tiles divide them."""
        tiles = math.prod(self.grid)
        heights = self.heights[-2:] if tiles > 32 else self.heights[-3:]  # taller ones are faster
        return min(math.ceil(tiles / height) * height for height in heights)


class _Matrices(NamedTuple):
    """Each is applied from the left."""

    output: np.ndarray
    image: np.ndarray
    weights: np.ndarray


@cache
def _matrices(side: int) -> _Matrices:
    """They evaluate polynomials at `_POINTS` and at infinity, and interpolate them again."""
    span = side + WINDOW - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack(
            [np.vander(_POINTS[: span - 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    image = np.linalg.inv(evaluation(span)).T.round(12)
    # Fractions move to the weights, where they cost nothing at run time.
    scales = np.array([[row[row != 0][-1]] for row in image])
    return _Matrices(evaluation(side).T, (image / scales).round(6), evaluation(WINDOW) * scales)


def transformed_weights(weights: np.ndarray, side: int) -> np.ndarray:
    matrix = _matrices(side).weights
    both_sides = np.kron(matrix, matrix).astype(weights.dtype)
    return np.tensordot(both_sides, weights.reshape(WINDOW**2, *weights.shape[2:]), 1)


def to_tiles(tiling: Tiling, top: int, left: int, image: te.Tensor) -> te.Tensor:
    batch, height, width, channels = map(int, image.shape)
    span, matrix, (_, down, across) = tiling.span, _matrices(tiling.side).image, tiling.grid

    def pixel(tile: tirx.Expr, i: int, j: tirx.Expr, channel: tirx.Expr) -> tirx.Expr:
        y = tile // across % down * tiling.side + i - top
        x = tile % across * tiling.side + j - left
        number = tile // (across * down) % batch
        nearest = image(number, _clamp(y, height), _clamp(x, width), channel)
        is_inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
        # A factor of 0 spares a branch. In a `Select`, TVM would load without the clamps.
        return nearest * is_inside.astype(image.dtype)

    half = te.compute(
        (tiling.rows, span, span, channels),
        lambda tile, j, a, c: _row_times(matrix, a, lambda i: pixel(tile, i, j, c)),
        name="half_transformed",
    )
    return te.compute(
        (span * span, tiling.rows, channels),
        lambda e, tile, c: _row_times(matrix, e % span, lambda j: half(tile, j, e // span, c)),
        name="tiles",
        attrs={TO_TILES: span},
    )


def product(tiles: te.Tensor, weights: te.Tensor) -> te.Tensor:
    channel = te.reduce_axis((0, tiles.shape[-1]), name="channel")
    return te.compute(
        (*tiles.shape[:-1], weights.shape[-1]),
        lambda e, tile, f: te.sum(tiles(e, tile, channel) * weights(e, channel, f), axis=channel),
        name="matmul",
    )


def from_tiles(tiling: Tiling, sums: te.Tensor) -> te.Tensor:
    side, span, matrix = tiling.side, tiling.span, _matrices(tiling.side).output
    _, down, across = tiling.grid
    half = te.compute(
        (*tiling.grid, span, side, tiling.shape[-1]),
        lambda n, y, x, b, i, f: _row_times(
            matrix, i, lambda a: sums(a * span + b, (n * down + y) * across + x, f)
        ),
        name="half_transformed",
    )
    return te.compute(
        tiling.shape,
        lambda n, y, x, f: _row_times(
            matrix, x % side, lambda b: half(n, y // side, x // side, b, y % side, f)
        ),
        name="image",
        attrs={FROM_TILES: side},
    )


def _row_times(matrix: np.ndarray, row: tirx.Expr, entry: Callable[[int], tirx.Expr]) -> tirx.Expr:
    """A row of `matrix` times a vector. Once its loop is unrolled, only that row's terms remain."""
    vector = [entry(column) for column in range(matrix.shape[1])]
    value, *others = (_weighted_sum(factors, vector) for factors in matrix)
    for number, other in enumerate(others, start=1):
        value = tirx.Select(row == number, other, value)
    return value


def _weighted_sum(factors: np.ndarray, terms: Sequence[tirx.Expr]) -> tirx.Expr:
    products = (term * float(f) for f, term in zip(factors, terms, strict=True) if f)
    return reduce(operator.add, products)


def _clamp(index: tirx.Expr, extent: int) -> tirx.Expr:
    return tirx.max(tirx.min(index, extent - 1), 0)
