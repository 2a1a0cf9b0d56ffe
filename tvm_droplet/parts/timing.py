"""Time our side against ONNX Runtime's."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from ..measure.turns import block, take_turns

Call = Callable[[], object]

_SECS, _ROUNDS = 1.0, range(2, 8)  # for a comparison, as far as so many rounds allow


def secs_of(call: Call) -> float:
    """Roughly. A first call is slow, but a long one is not worth another."""
    first = _timed(call)
    return first if first > _SECS / 2 else min(_timed(call) for _ in range(3))


def compared(ours: Call, theirs: Call, rough_secs: float) -> tuple[float, float]:
    """Each one's seconds, from blocks of calls in turns."""
    rounds = min(max(int(_SECS / (4 * rough_secs)), _ROUNDS[0]), _ROUNDS[-1])
    calls = enumerate([ours, theirs])
    turns = {at: partial(block, partial(_timed, x), least=1, own_threads=True) for at, x in calls}
    readings = take_turns(turns, rounds)
    # A busy machine only ever adds time, and may have done so for most of one side's blocks.
    ours_secs, theirs_secs = (min(map(statistics.median, blocks)) for blocks in readings.values())
    return ours_secs, theirs_secs


def _timed(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
