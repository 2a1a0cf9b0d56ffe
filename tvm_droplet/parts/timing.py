"""Time our side against ONNX Runtime's. The verdict is cached, so noise must not decide it."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ..measure.turns import block, take_turns
from ..report import units

Call = Callable[[], object]

_MOST_TIME = 0.97  # of the peer's, for a round to be won
_LEAD = 3  # of rounds, by which one side wins
_PATIENCE_SECS = 10.0  # after which a majority does
_BLOCK_SECS, _MOST_CALLS = 0.02, 200
_LONG_SECS = 0.5


class Comparison(NamedTuple):
    ours: float
    theirs: float

    @property
    def is_won(self) -> bool:
        return self.ours <= _MOST_TIME * self.theirs

    def __str__(self) -> str:
        return f"it takes {units.latency(self.ours)} against {units.latency(self.theirs)}"


def secs_of(call: Call) -> float:
    """Roughly. A first call is slow, but a long one is not worth more than one other."""
    first = _timed(call)
    return min(_timed(call) for _ in range(1 if first > _LONG_SECS else 3))


def compared(ours: Call, theirs: Call, rough_secs: float) -> Comparison:
    """In turns. Both get equally many calls, and so a seeded model draws the same numbers."""
    calls = min(math.ceil(_BLOCK_SECS / rough_secs), _MOST_CALLS)
    deadline = time.monotonic() + _PATIENCE_SECS

    def turn(call: Call) -> float:
        return statistics.median(block(partial(_timed, call), 0.0, calls, own_threads=True))

    def is_settled(readings: Mapping[int, list[float]]) -> bool:
        lead = sum(1 if x.is_won else -1 for x in map(Comparison, *readings.values()))
        return abs(lead) >= _LEAD or (lead != 0 and time.monotonic() > deadline)

    turns = {0: partial(turn, ours), 1: partial(turn, theirs)}
    readings = take_turns(turns, _LEAD, is_settled=is_settled)
    # There is an odd number of rounds, or the middle two agree.
    rounds = sorted(map(Comparison, *readings.values()), key=lambda x: x.ours / x.theirs)
    return rounds[len(rounds) // 2]


def _timed(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
