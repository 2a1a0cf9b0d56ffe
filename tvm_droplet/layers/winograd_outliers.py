"""Keep Winograd's convolution from spreading one odd pixel over a whole square of outputs.

Its transforms mix all pixels that the square reads, so each output gets the rounding errors of the
largest of them, and any NaN. The image's transform therefore also weighs the square. If some
window is much weaker than the whole, the square's outputs are computed again, the direct way.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from tvm import tirx

from ..loops.code import Code, Tensor
from ..loops.lanes import across_lanes
from .winograd_matrices import WINDOW, on_both_sides, weighted_sum, weights_from_planes

#: By a square's side: how many times a window's Euclidean norm that of all its pixels may be. The
#: worst errors are 130 and 25 ulp of the latter, which then stay under 1e-3 of the former.
_MOST_CONTRAST = {4: 48, 2: 256}
_FLOAT = np.finfo(np.float32)
#: Of the sum of a window's weights: what undoing their transform can leave of a zero.
_WEIGHT_NOISE = 2 * _FLOAT.eps


class Contrast:
    """Sums the squares of the pixels that one square of outputs reads, over all channels.

    The windows of 2x2 outputs all hold the 2x2 pixels at their centre, their *core*. So the
    weakest core is a lower bound for every window, and each pixel is added only once.
    """

    def __init__(self, code: Code, side: int) -> None:
        self._code, self._side = code, side
        self._corners = list(itertools.product(range(0, side, 2), repeat=2))  # of 2x2 outputs
        self._cores = {
            (top + y, left + x): number
            for number, (top, left) in enumerate(self._corners)
            for y, x in itertools.product((1, 2), repeat=2)
        }
        self._border = len(self._corners)  # the number of the sum for all other pixels
        self._sums = code.scratch((self._border + 1, code.lanes))
        for number in range(self._border + 1):
            code.store(self._sums, (number, code.vector(0)), code.spread(_float(0)))

    def add(self, x: int, column: Sequence[tirx.Expr]) -> None:
        """One channel of a column of pixels, inside `Code.in_lanes`."""
        for y, pixel in enumerate(column):
            at = self._cores.get((y, x), self._border), self._code.lane
            self._code.store(self._sums, at, pixel * pixel + self._sums[at])

    def is_mild(self, has_output: Callable[[int, int], tirx.Expr | bool]) -> tirx.Expr:
        """False for any NaN or infinity too. Outputs beyond the image's edge do not count."""
        *cores, border = map(self._over_lanes, range(self._border + 1))
        limit = _float(_FLOAT.max)
        for corner, core in zip(self._corners, cores, strict=True):
            # With the smallest number on top, a square of zeros is mild.
            own = tirx.min(core * _MOST_CONTRAST[self._side] ** 2 + _float(_FLOAT.tiny), limit)
            is_stored = has_output(*corner)
            limit = self._code.let(own if is_stored is True else tirx.Select(is_stored, own, limit))
        # By their bits, in which a NaN is above all, however LLVM turns the comparison around.
        total = reduce(operator.add, cores, border)
        return tirx.reinterpret("uint32", total) < tirx.reinterpret("uint32", limit)

    def _over_lanes(self, number: int) -> tirx.Expr:
        return across_lanes(self._code, tirx.Add, [self._sums[number, self._code.vector(0)]])


def direct_square(
    code: Code,
    side: int,
    channels: int,
    pixel: Callable[[tirx.Expr, tirx.Expr, tirx.Expr], tirx.Expr],
    plane: Callable[[int, tirx.Expr], tirx.Expr],
) -> Tensor:
    """A square of outputs for one vector of filters, each from its own window alone.

    `pixel` takes a row, a column and a channel, and `plane` a plane's number and a channel, for a
    vector of transformed weights. It is rarely run, so its loops stay loops.
    """
    sums, lanes = code.scratch((side, side, code.lanes)), code.vector(0)
    with code.loops((side, side)) as (i, j):
        code.store(sums, (i, j, lanes), code.spread(_float(0)))
    with code.loop(channels) as channel:
        planes = [plane(number, channel) for number in range((side + WINDOW - 1) ** 2)]
        weights = _untransformed(code, side, planes)
        with code.loops((side, side)) as (i, j):
            window = itertools.product(range(WINDOW), repeat=2)
            terms = (
                code.spread(pixel(i + y, j + x, channel)) * weight
                for (y, x), weight in zip(window, weights, strict=True)
            )
            code.store(sums, (i, j, lanes), reduce(operator.add, terms, sums[i, j, lanes]))
    return sums


def _untransformed(code: Code, side: int, planes: Sequence[tirx.Expr]) -> list[tirx.Expr]:
    """A window's weights, right to the last bits of its largest. So a library needs no second copy.

    A weight of zero comes back as zero, or it would let a part of a huge pixel through.
    """

    def undo(vector: Sequence[tirx.Expr]) -> list[tirx.Expr]:
        return [weighted_sum(row, vector) for row in weights_from_planes(side)]

    weights = list(map(code.let, on_both_sides(undo, planes, code.let)))
    noise = code.let(reduce(operator.add, map(tirx.abs, weights)) * _float(_WEIGHT_NOISE))
    zero = code.spread(_float(0))
    return [code.let(tirx.Select(tirx.abs(weight) < noise, zero, weight)) for weight in weights]


def _float(value: float | np.floating) -> tirx.Expr:
    return tirx.const(float(value), "float32")
