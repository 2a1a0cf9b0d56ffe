"""The matrices of Winograd's convolution (Lavin and Gray, 2016), and how to multiply by them."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from tvm import tirx

WINDOW = 3
#: By the side of a square of outputs. The usual points for 4, which are 0, ±1 and ±2, make the
#: worst rounding error three times as large. Those for 2 keep the transforms in whole numbers.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.75, -0.75, 1.5, -1.5)}


class Matrices(NamedTuple):
    """Each is applied from the left."""

    output: np.ndarray
    image: np.ndarray
    weights: np.ndarray


@cache
def winograd(side: int) -> Matrices:
    """Along one axis. They evaluate polynomials at `_POINTS` and infinity, and interpolate them."""
    span = side + WINDOW - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    image = np.linalg.inv(evaluation(span)).T.round(12)
    # Fractions move to the weights, where they cost nothing at run time.
    scales = np.array([[row[row != 0][-1]] for row in image])
    return Matrices(evaluation(side).T, (image / scales).round(6), evaluation(WINDOW) * scales)


def transformed_weights(weights: np.ndarray, side: int) -> np.ndarray:
    """From the axes (y, x, channel, filter) to (plane, channel, filter)."""
    matrix = winograd(side).weights
    both_sides = np.kron(matrix, matrix).astype(weights.dtype)
    return np.tensordot(both_sides, weights.reshape(WINDOW**2, *weights.shape[2:]), 1)


@cache
def weights_from_planes(side: int) -> np.ndarray:
    """A left inverse of the weights' transform, which reads only four of its rows.

    Those for 0 and infinity hold the outer weights, and a pair of points differs by the middle one.
    """
    forward = winograd(side).weights
    inverse = np.zeros(forward.T.shape)
    inverse[0, 0] = 1 / forward[0, 0]
    inverse[1, 1:3] = 0.5 / forward[1:3, 1]
    inverse[2, -1] = 1 / forward[-1, 2]
    return inverse


def winograd_gain(planes: int) -> float:
    """How much the transforms of the image and of the output magnify random values together."""
    matrices = winograd(math.isqrt(planes) - WINDOW + 1)
    return math.prod(float((m**2).sum() / len(m)) for m in (matrices.image, matrices.output))


def weighted_sum(factors: np.ndarray, terms: Sequence[tirx.Expr]) -> tirx.Expr:
    """A term without a factor goes first, so that each other is one instruction."""
    pairs = sorted(zip(factors, terms, strict=True), key=lambda pair: pair[0] != 1)
    dtype = str(terms[0].ty.dtype)
    kind = float if "float" in dtype else int
    return reduce(operator.add, (x * tirx.const(kind(f), dtype) for f, x in pairs if f))


#: Gives an expression a name, so that it is computed once.
Let = Callable[[tirx.Expr], tirx.Expr]
#: One of the matrices times a vector.
Transform = Callable[[Sequence[tirx.Expr]], list[tirx.Expr]]


def image_transform(side: int, let: Let) -> Transform:
    """The rows for opposite points share their even terms and their odd ones."""
    matrix = winograd(side).image

    def transform(pixels: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        results = [weighted_sum(matrix[0], pixels)]
        for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
            odd = (plus - minus) / 2
            factor = odd[odd != 0][-1]
            parts = [let(weighted_sum(row, pixels)) for row in (plus - odd, odd / factor)]
            results += [weighted_sum(np.array([1, sign * factor]), parts) for sign in (1, -1)]
        return [*results, weighted_sum(matrix[-1], pixels)]

    return transform


def output_transform(side: int, let: Let) -> Transform:
    """A row needs only the sum of the planes for opposite points, or only their difference."""
    matrix = winograd(side).output
    plus, minus = matrix[:, 1:-1:2], matrix[:, 2:-1:2]
    paired = np.hstack([matrix[:, [0, -1]], (plus + minus) / 2, (plus - minus) / 2])

    def transform(planes: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        pairs = list(zip(planes[1:-1:2], planes[2:-1:2], strict=True))
        terms = [planes[0], planes[-1]]
        terms += [let(a + b) for a, b in pairs] + [let(a - b) for a, b in pairs]
        return [weighted_sum(row, terms) for row in paired]

    return transform


def on_both_sides(
    transform: Transform, square: Sequence[tirx.Expr], let: Let
) -> Iterator[tirx.Expr]:
    """Down the columns of a square in row-major order, and then along its rows."""
    size = math.isqrt(len(square))
    return along_rows(transform, [list(map(let, transform(square[x::size]))) for x in range(size)])


def along_rows(transform: Transform, columns: Sequence[Sequence[tirx.Expr]]) -> Iterator[tirx.Expr]:
    """Lazily, so that each row's results can be stored before the next is begun."""
    for row in zip(*columns, strict=True):
        yield from transform(row)
