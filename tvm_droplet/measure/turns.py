"""Time several sides in turns, so that a drift in the machine's speed touches all alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

Side = TypeVar("Side", bound=Hashable)
Reading = TypeVar("Reading")

_BLOCK_SECS = 0.02  # short beside a drift, and long beside a time slice of the system
_LEAST_SAMPLES = 3  # so that a block's median survives one interruption
_QUIET_WINDOW_SECS = 0.02  # the process's CPU time may be counted in ticks of 10 ms
_QUIET_SHARE = 0.1  # of one core
_LONGEST_WAIT_SECS = 1.0  # some pools never sleep


def take_turns(
    turns: Mapping[Side, Callable[[], Reading]],
    rounds: int,
    secs: float = 0.0,
    *,
    is_settled: Callable[[dict[Side, list[Reading]]], bool] = lambda _: True,
) -> dict[Side, list[Reading]]:
    """Each side's reading in each round.

    It goes on for at least so many `rounds` and `secs`, and then until the readings are settled.
    Every second round runs backwards, so that no side always follows the same other one.
    """
    readings: dict[Side, list[Reading]] = {side: [] for side in turns}
    order, played, end = list(turns), 0, time.perf_counter() + secs
    while played < rounds or time.perf_counter() < end or not is_settled(readings):
        for side in order:
            readings[side].append(turns[side]())
        order.reverse()
        played += 1
    return readings


def block(
    sample: Callable[[], Reading],
    secs: float = _BLOCK_SECS,
    least: int = _LEAST_SAMPLES,
    *,
    own_threads: bool = False,
) -> list[Reading]:
    """One side's turn: at `least` so many samples, for at least so many `secs`.

    If the sides have their `own_threads`, it first waits for those of the others to sleep.
    """
    if own_threads:
        wait_until_threads_sleep()
    sample()  # wakes this side's threads, and brings its data back into the cache
    readings: list[Reading] = []
    end = time.perf_counter() + secs
    while time.perf_counter() < end or len(readings) < least:
        readings.append(sample())
    return readings


def in_turns(
    samplers: Mapping[Side, Callable[[], float]],
    rounds: int,
    block_secs: float = _BLOCK_SECS,
    *,
    own_threads: bool = False,
) -> dict[Side, float]:
    """The median of each side's samples, over so many rounds of blocks."""
    turns = {
        side: partial(block, sample, block_secs, own_threads=own_threads)
        for side, sample in samplers.items()
    }
    return {
        side: statistics.median(itertools.chain(*blocks))
        for side, blocks in take_turns(turns, rounds).items()
    }


def wait_until_threads_sleep() -> None:
    """A thread pool spins for a while after its work, on the cores that the next side needs."""
    deadline = time.perf_counter() + _LONGEST_WAIT_SECS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_WINDOW_SECS)
        if time.process_time() - used < _QUIET_SHARE * _QUIET_WINDOW_SECS:
            return
