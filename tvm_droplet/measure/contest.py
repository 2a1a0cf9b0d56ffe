"""How long to time each candidate, and when one of them is the task's new best.

The machine's speed drifts, so a time means something only beside the best kernel's time a moment
earlier or later. Candidates are timed in turns with the best, and their samples are stored on the
best's scale: (candidate now / best now) x the best's stored time.
"""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from .errors import MeasureError

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
K_contra = TypeVar("K_contra", contravariant=True)

_GIVEN_UP, _LEAST_PATIENCE_SECS = 6.0, 0.06  # a first call ends at this many times the best's time
_HOPELESS = 2.5  # times slower at the probe, which is more than drift explains,
_COLD_START_SECS = 0.005  # plus what waking threads and cold pages can add
_STALL_SECS = 0.03  # a busy host can take a few time slices to wake a virtual core
_FIRST_HEAT = 8  # kernels that are probed before there is a best to limit the others by
_BEHIND = (1.3, 1.12)  # times slower at its best, after one round and after two
MIN_ROUNDS, _MAX_ROUNDS = 4, 12
_STAGE_SECS = 0.12  # beyond the fewest rounds, a stage stops when it has taken this long
_SHORTEST_SAMPLE_SECS = 1.5e-3
_LONGEST_FOR_A_FIGURE = 0.3  # seconds of one call, beyond which even a thorough contest is brief
_SPIKE = 1.1
_DISTURBED = 1.15  # the best's time now, over its calmest
_CALM_WAIT_SECS = 0.4
_LEAST_GAIN = 0.008


class Stopwatch(Protocol[K_contra]):
    """Each method raises `MeasureError` if the kernel fails."""

    def probe(self, kernel: K_contra, limit_secs: float = ...) -> float: ...
    def sample(self, kernel: K_contra) -> float: ...
    def check(self, kernel: K_contra) -> None: ...


@dataclass
class Outcome:
    secs: list[float] = field(default_factory=list)  # on the best's scale
    raw_secs: list[float] = field(default_factory=list)
    error: MeasureError | None = None
    at: float | None = None  # when its timing ended, on the monotonic clock


class Contest(Generic[K]):
    """One task's best kernel, and the timing of its challengers."""

    def __init__(self, stopwatch: Stopwatch[K]) -> None:
        self.best: K | None = None
        self.best_secs = math.inf  # as stored
        self._best_now = math.inf  # as last timed
        self._best_when_calm = math.inf
        self._best_lately = math.inf  # outlives the batch, and so may be stale
        #: Whether a clear loser too gets its rounds, for its time is to be shown.
        self.is_thorough = False
        self._stopwatch, self._lock = stopwatch, threading.Lock()

    def on(self, stopwatch: Stopwatch[K], action: Callable[[Contest[K]], T]) -> T:
        """Do `action` with the same best on another machine, where its times so far mean nothing.

        A new best is kept, unless a better one has come from a third machine meanwhile.
        """
        other = Contest(stopwatch)
        other.is_thorough = self.is_thorough
        with self._lock:
            other.best, other.best_secs = self.best, self.best_secs
        value = action(other)
        with self._lock:
            if other.best_secs < self.best_secs:
                self.best, self.best_secs = other.best, other.best_secs
        return value

    def restore(self, kernel: K, stored_secs: float) -> None:
        """Take up the best of an earlier run, if its output is right."""
        self._stopwatch.check(kernel)
        self.best, self.best_secs = kernel, stored_secs

    def run(self, kernels: Sequence[K]) -> list[Outcome]:
        if self.best is None and len(kernels) > _FIRST_HEAT:
            return self.run(kernels[:_FIRST_HEAT]) + self.run(kernels[_FIRST_HEAT:])
        outcomes = [Outcome() for _ in kernels]
        limit = max(_GIVEN_UP * self._best_lately, _LEAST_PATIENCE_SECS)
        limit = max(limit, self.is_thorough * 2 * _LONGEST_FOR_A_FIGURE)
        for kernel, outcome in zip(kernels, outcomes, strict=True):
            try:
                outcome.raw_secs.append(self._stopwatch.probe(kernel, limit))
            except MeasureError as error:
                outcome.error = error
        entrants = [pair for pair in zip(kernels, outcomes, strict=True) if not pair[1].error]
        self._best_now = math.inf
        # The likely winner goes first, so that the rest lose quickly and few need checking.
        for kernel, outcome in sorted(entrants, key=lambda pair: pair[1].raw_secs[0]):
            try:
                outcome.secs = self._judge(kernel, outcome.raw_secs)
            except MeasureError as error:
                outcome.error = error
            outcome.at = time.monotonic()
        return outcomes

    def time_best(self) -> float | None:
        """The best's time now, which is not on the stored scale."""
        if self.best is None:
            return None
        rounds = 2 * _rounds_for(self._stopwatch.probe(self.best))
        self._sample_best()
        self._await_calm()
        return statistics.median(self._sample_best() for _ in range(rounds))

    def _judge(self, kernel: K, raw: list[float]) -> list[float]:
        if self.best is None:
            self._stopwatch.check(kernel)
            raw += [self._stopwatch.sample(kernel) for _ in range(_rounds_for(raw[0]))]
            return self._crown(kernel, _without_spikes(raw[1:]))
        if self._best_now == math.inf:
            self._sample_best()
        hopeless_secs = _HOPELESS * self._best_now + _COLD_START_SECS
        if hopeless_secs < raw[0] < hopeless_secs + _STALL_SECS:
            raw.append(self._stopwatch.probe(kernel))
        if self.is_thorough and min(raw) < max(_LONGEST_FOR_A_FIGURE, hopeless_secs):
            rounds = _rounds_for(min(raw) + self._best_now)
            ratios = _without_spikes([self._round(kernel, raw) for _ in range(rounds)])
        elif min(raw) > hopeless_secs:
            return [min(raw) / self._best_now * self.best_secs]
        else:
            ratios = self._screen(kernel, raw)
        if statistics.fmean(ratios) < 1 - _LEAST_GAIN:
            # The samples that made it a contender are biased in its favour: take fresh ones.
            self._await_calm()
            ratios = self._confirm(kernel, raw)
            if _is_ahead(ratios, 2.0):
                self._stopwatch.check(kernel)
                return self._crown(kernel, [ratio * self.best_secs for ratio in ratios])
        # The database ranks by mean, so a kernel that was not crowned is stored as a tie at best.
        lift = max(1.0, (1 + _LEAST_GAIN / 5) / statistics.fmean(ratios))
        return [ratio * lift * self.best_secs for ratio in ratios]

    def _screen(self, kernel: K, raw: list[float]) -> list[float]:
        ratios: list[float] = []
        for played in range(1, _rounds_for(min(raw) + self._best_now) + 1):
            earlier_best = self._best_now
            ratios.append(self._round(kernel, raw))
            if played <= len(_BEHIND):
                # A spike only slows a sample, and drift may have come between any two.
                kindest = min(raw) / max(earlier_best, self._best_now)
                if min(kindest, *ratios) > _BEHIND[played - 1]:
                    break
                if max(ratios) < 1 / _BEHIND[played - 1]:
                    break
            elif _is_behind(_without_spikes(ratios)) or _is_ahead(_without_spikes(ratios), 1.0):
                break
        return _without_spikes(ratios)

    def _confirm(self, kernel: K, raw: list[float]) -> list[float]:
        ratios: list[float] = []
        for played in range(1, 2 * _rounds_for(min(raw) + self._best_now) + 1):
            ratios.append(self._round(kernel, raw))
            calm = _without_spikes(ratios)
            is_rout = played >= 2 and max(ratios) < 1 / _HOPELESS  # the old best is dear to time
            if is_rout or (played >= MIN_ROUNDS and (_is_ahead(calm, 4.0) or _is_behind(calm))):
                break
        return _without_spikes(ratios)

    def _round(self, kernel: K, raw: list[float]) -> float:
        """Time the kernel between two samples of the best, and return its ratio to them."""
        before = self._best_now
        raw.append(self._stopwatch.sample(kernel))
        self._sample_best()
        low, high = sorted([before, self._best_now])
        # A spike in the best's sample would flatter the kernel in two rounds.
        return raw[-1] / (low if high > _SPIKE * low else math.sqrt(low * high))

    def _sample_best(self) -> float:
        assert self.best is not None
        self._best_lately = self._best_now = self._stopwatch.sample(self.best)
        self._best_when_calm = min(self._best_when_calm, self._best_now)
        return self._best_now

    def _await_calm(self) -> None:
        """A neighbour on the core or in the cache slows kernels unequally, and so reorders them."""
        waited = 0.0
        while self._best_now > _DISTURBED * self._best_when_calm:
            if waited > _CALM_WAIT_SECS:
                self._best_when_calm *= 1.05  # it may be here to stay
                return
            waited += max(self._sample_best(), _SHORTEST_SAMPLE_SECS)

    def _crown(self, kernel: K, secs: list[float]) -> list[float]:
        self.best, self.best_secs, self._best_now = kernel, statistics.fmean(secs), math.inf
        return secs


def _rounds_for(round_secs: float) -> int:
    affordable = int(_STAGE_SECS / max(round_secs, 2 * _SHORTEST_SAMPLE_SECS))
    return min(max(affordable, MIN_ROUNDS), _MAX_ROUNDS)


def _without_spikes(values: list[float]) -> list[float]:
    """Pull outliers in to three median deviations, so that one interruption decides nothing."""
    middle = statistics.median(values)
    reach = 3 * statistics.median(abs(value - middle) for value in values)
    return [float(value) for value in np.clip(values, middle - reach, middle + reach)]


def _standard_error(ratios: list[float]) -> float:
    return statistics.stdev(ratios) / math.sqrt(len(ratios))


def _is_ahead(ratios: list[float], standard_errors: float) -> bool:
    margin = max(standard_errors * _standard_error(ratios), _LEAST_GAIN)
    return statistics.fmean(ratios) + margin < 1


def _is_behind(ratios: list[float]) -> bool:
    """Unlikely to be a gain worth having."""
    return statistics.fmean(ratios) - _standard_error(ratios) > 1 - _LEAST_GAIN
