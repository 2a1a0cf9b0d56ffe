"""The sizes that a tile may have along one axis."""

import math

from ...cpu.cpu import Cpu
from ..registers import LEAST_LANES, partial_sum_widths

_RAGGED_HEIGHTS = (2, 3, 4, 5, 6, 8, 12)
_MOST_VECTORS = 8  # in one row of a tile
_LEAST_FILLED = 0.74  # of the lanes of a row


def divisors(number: int) -> list[int]:
    """In rising order. The search's core has its own, since it may import nothing of ours."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def heights(extent: int, cpu: Cpu, *, may_be_ragged: bool) -> list[int]:
    exact = [n for n in divisors(extent) if n <= cpu.registers]
    ragged = [n for n in _RAGGED_HEIGHTS if n < extent and _is_far(n, exact)]
    return sorted({*exact, *(ragged if may_be_ragged else ())})


def widths(extent: int, lanes: int, *, may_be_ragged: bool, may_be_odd: bool) -> list[int]:
    """Along the lanes. An odd row ends in a short vector. At 1, LLVM makes its own vectors."""
    exact = [n for n in divisors(extent) if n <= _MOST_VECTORS * lanes]
    whole = list(range(lanes, min(_MOST_VECTORS * lanes + 1, extent), lanes))
    if extent % lanes == 0:
        dense = [n for n in exact if n % lanes == 0]
        whole = [n for n in whole if _is_far(n, dense)]
    elif may_be_odd:
        filled = {n: n / lanes / math.ceil(n / lanes) for n in exact}
        dense = [n for n in exact if n == extent or filled[n] >= _LEAST_FILLED]
    else:
        dense = [n for n in exact if n < lanes]
    half = [n for n in exact if 2 * n == lanes]
    return sorted({1, *half, *dense, *(whole if may_be_ragged else ())})


def partial_sums(extent: int, cpu: Cpu, lanes: int, *, may_be_ragged: bool) -> list[int]:
    options = [n for n in partial_sum_widths(cpu) if LEAST_LANES <= n <= extent]
    is_ragged = may_be_ragged and extent % lanes > 0
    return [n for n in options if is_ragged or extent % n == 0] or [1]


def _is_far(size: int, exact: list[int]) -> bool:
    """Whether no tile that divides the axis is nearly of this size."""
    return all(not 0.8 <= other / size <= 1.25 for other in exact)
