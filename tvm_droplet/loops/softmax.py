"""The part of a softmax that goes along a row in scratch memory."""

from functools import reduce

from tvm import tirx

from ..shapes.sizes import Extent, ceil_div
from .code import Code, Kind, Tensor, index
from .lanes import across_lanes
from .vector_math import decay

_CHAINS = 4  # of a row's maximum, to hide the latency of each


def exponentiate(
    code: Code, scores: Tensor, row: tirx.Expr, vectors: Extent
) -> tuple[tirx.Expr, tirx.Expr]:
    """Turn so many vectors of scores into weights, of which the largest is 1.

    Returns the highest score, and the sum of the weights.
    """
    lanes = code.lanes
    peaks = code.scratch((_CHAINS, lanes))
    for chain in range(_CHAINS):
        code.store(peaks, (chain, code.vector(0)), code.spread(tirx.min_value("float32")))
    with code.loop(ceil_div(vectors, _CHAINS)) as step:
        for chain in range(_CHAINS):
            at = (chain, code.vector(0))
            vector = tirx.min(step * _CHAINS + chain, index(vectors - 1))
            code.store(peaks, at, tirx.Max(peaks[at], scores[row, code.vector(vector * lanes)]))
    highest = reduce(tirx.Max, (peaks[chain, code.vector(0)] for chain in range(_CHAINS)))
    peak, totals = across_lanes(code, tirx.Max, [highest]), code.scratch((lanes,))
    code.store(totals, [code.vector(0)], code.spread(tirx.const(0, "float32")))
    with code.loop(vectors) as step, code.loop(lanes, Kind.VECTORIZED) as lane:
        weight = code.let(decay(scores[row, step * lanes + lane] - peak))
        code.store(scores, (row, step * lanes + lane), weight)
        code.store(totals, [lane], totals[lane] + weight)
    return peak, across_lanes(code, tirx.Add, [totals[code.vector(0)]])
