"""Ways to multiply less. Each transforms both operands, multiplies planes, and transforms back."""

import math
import operator
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

WINDOW = 3
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)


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
        return np.vstack(
            [np.vander(_POINTS[: span - 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    image = np.linalg.inv(evaluation(span)).T.round(12)
    # Fractions move to the weights, where they cost nothing at run time.
    scales = np.array([[row[row != 0][-1]] for row in image])
    return Matrices(evaluation(side).T, (image / scales).round(6), evaluation(WINDOW) * scales)


def winograd_gain(planes: int) -> float:
    """How much the transforms of the image and of the output magnify random values together."""
    matrices = winograd(math.isqrt(planes) - WINDOW + 1)
    return math.prod(float((m**2).sum() / len(m)) for m in (matrices.image, matrices.output))


def _signs(*rows: str) -> np.ndarray:
    return np.array([["-.+".index(sign) - 1.0 for sign in row] for row in rows])


#: On the quarters of each matrix, in row-major order (Strassen, 1969).
STRASSEN = Matrices(
    _signs("+..+-.+", "..+.+..", ".+.+...", "+-+..+."),
    _signs("+..+", "..++", "+...", "...+", "++..", "-.+.", ".+.-"),
    _signs("+..+", "+...", ".+.-", "-.+.", "...+", "++..", "..++"),
)


def weighted_sum(factors: np.ndarray, terms: Sequence[Any]) -> Any:
    """A term without a factor goes first, so that each other is one instruction."""
    pairs = sorted(zip(factors, terms, strict=True), key=lambda pair: pair[0] != 1)
    dtype = str(terms[0].ty.dtype)
    kind = float if "float" in dtype else int
    return reduce(operator.add, (x * tirx.const(kind(f), dtype) for f, x in pairs if f))
