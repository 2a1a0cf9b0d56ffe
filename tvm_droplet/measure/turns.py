"""Time several things in turns, so that a drift in the machine's speed touches all alike."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

_LEAST_SAMPLES = 3
_QUIET_WINDOW_SECS, _LONGEST_WAIT_SECS = 0.02, 1.0


def in_turns(
    samplers: Mapping[K, Callable[[], float]],
    rounds: int,
    block_secs: float = 0.02,
    *,
    own_threads: bool = False,
) -> dict[K, float]:
    """The median of each side's samples, taken in blocks. Sides may have `own_threads`."""
    samples: dict[K, list[float]] = {key: [] for key in samplers}
    for number in range(rounds):
        for key in list(samplers)[:: -1 if number % 2 else 1]:
            if own_threads:
                _wait_until_threads_sleep()
            samplers[key]()  # wakes this side's threads, and brings its data back into the cache
            end, least = time.perf_counter() + block_secs, len(samples[key]) + _LEAST_SAMPLES
            while time.perf_counter() < end or len(samples[key]) < least:
                samples[key].append(samplers[key]())
    return {key: statistics.median(values) for key, values in samples.items()}


def _wait_until_threads_sleep() -> None:
    """A thread pool spins for a while after its work, on the cores that the next side needs."""
    deadline = time.perf_counter() + _LONGEST_WAIT_SECS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_WINDOW_SECS)
        if time.process_time() - used < _QUIET_WINDOW_SECS / 10:
            return
