"""Time several versions of many kernels, all in the same calls of a model."""

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from .profiling import ModelClock
from .stand_ins import StandIn, standing_in

K = TypeVar("K", bound=Hashable)
#: One version of a kernel: what stands in at each of its launches.
Version = Mapping[int, StandIn]

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 48


def heat(
    clock: ModelClock,
    versions: Mapping[K, Sequence[Version]],
    secs: float,
    rng: np.random.Generator,
) -> dict[K, np.ndarray]:
    """Each kernel's readings, by version. Those in one column were taken in the same round.

    In a round, each launch has each version once, in an order of its own. So what slows a whole
    call touches all versions alike, and so does a neighbour's version.
    """
    calls, end = max(map(len, versions.values())), time.monotonic() + secs
    rounds: list[dict[K, np.ndarray]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < end):
        rounds.append(_round(clock, versions, calls, rng))
    return {key: np.hstack([own[key] for own in rounds]) for key in versions}


def _round(
    clock: ModelClock, versions: Mapping[K, Sequence[Version]], calls: int, rng: np.random.Generator
) -> dict[K, np.ndarray]:
    orders = {key: rng.permutation(calls) for key in versions}
    readings = {key: np.empty((len(own), len(own[0]))) for key, own in versions.items()}
    for call in range(calls):
        # A kernel with fewer versions than the round has calls runs its first in the others.
        turns = [
            (key, place, launch, int(orders[key][(call + place) % calls]))
            for key, own in versions.items()
            for place, launch in enumerate(own[0])
        ]
        table = {
            launch: versions[key][turn if turn < len(versions[key]) else 0][launch]
            for key, _, launch, turn in turns
        }
        with standing_in(clock.engine, len(clock.kernels), table):
            secs = clock.call()[1]
        for key, place, launch, turn in turns:
            if turn < len(versions[key]):
                readings[key][turn, place] = secs[launch] / clock.kernels[launch]["calls"]
    return readings
