"""The timing decisions, on a made-up clock. A kernel here is its true time."""

import math
import statistics
from collections import Counter

import numpy as np
import pytest

from tvm_droplet.measure.contest import Contest
from tvm_droplet.measure.errors import MeasureError


class DriftingClock:
    """The machine's speed wanders or jumps between 1x and 2x, with noise and spikes."""

    def __init__(self, seed, jumps=False, wrong=()):
        self.rng = np.random.default_rng(seed)
        self.now = self.rng.uniform(0, 10)
        self.jumps, self.wrong = jumps, wrong
        self.calls, self.checked = Counter(), []

    def sample(self, kernel):
        wave = math.sin(self.now * 5)
        slowdown = 1.5 + 0.5 * (math.copysign(1, wave) if self.jumps else wave)
        spike = 1.6 if self.rng.random() < 0.03 else 1
        secs = kernel * slowdown * spike * self.rng.normal(1, 0.01)
        self.now += secs
        self.calls[kernel] += 1
        return secs

    def probe(self, kernel, limit_secs=math.inf):
        if kernel > limit_secs:
            raise MeasureError("given up")
        return self.sample(kernel)

    def check(self, kernel):
        self.checked.append(kernel)
        if kernel in self.wrong:
            raise MeasureError("wrong output")


@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_under_drift_a_slower_kernel_is_not_crowned_and_a_faster_one_not_missed(seed, jumps):
    clock = DriftingClock(seed, jumps)
    contest = Contest(clock)
    (first,) = contest.run([0.002])
    for batch in range(10):
        clock.now += 0.7  # building
        outcomes = contest.run([0.0021 + 1e-5 * batch, 0.0024])
        assert contest.best == 0.002
        assert all(statistics.fmean(o.secs) > statistics.fmean(first.secs) for o in outcomes)
    clock.now += 0.7
    _, faster = contest.run([0.0022, 0.0018])
    assert contest.best == 0.0018
    assert statistics.fmean(faster.secs) / statistics.fmean(first.secs) == pytest.approx(
        0.9, abs=0.04
    )


def test_a_kernel_that_wins_only_while_the_machine_is_disturbed_is_not_crowned():
    class Disturbed(DriftingClock):
        until = 0.0

        def sample(self, kernel):
            secs = {0.002: 0.004, 0.0023: 0.003}[kernel] if self.now < self.until else kernel
            self.now += secs
            return secs * self.rng.normal(1, 0.005)

    clock = Disturbed(0)
    contest = Contest(clock)
    contest.run([0.002])
    contest.run([0.0023])
    clock.until = clock.now + 0.3
    contest.run([0.0023])
    assert contest.best == 0.002


def test_a_clear_loser_gets_one_probe_and_a_contender_several_samples():
    clock = DriftingClock(0)
    contest = Contest(clock)
    contest.run([0.002])
    loser, contender = contest.run([0.055, 0.00199])
    assert clock.calls[0.055] == len(loser.secs) == 1
    assert len(contender.secs) >= 3


def test_a_stall_at_its_probe_does_not_condemn_a_fast_kernel():
    class Stalling(DriftingClock):
        def probe(self, kernel, limit_secs=math.inf):
            stall = 0.0 if self.calls[kernel] else 0.02
            return self.sample(kernel) + stall

    clock = Stalling(0)
    contest = Contest(clock)
    contest.run([0.0004])
    contest.run([0.0003, 0.007])
    assert contest.best == 0.0003
    assert clock.calls[0.007] == 2


def test_a_far_slower_kernel_is_given_up_but_never_for_a_wrong_one():
    contest = Contest(DriftingClock(0, wrong=[0.001]))
    outcomes = contest.run([0.001, *[0.1] * 7, 0.09, 5.0])
    assert [str(outcome.error or "") for outcome in outcomes[1:]] == [""] * 8 + ["given up"]


def test_a_new_best_is_stored_with_fresh_samples_only():
    contest = Contest(DriftingClock(0))
    contest.run([0.002])
    (winner,) = contest.run([0.001])
    assert 4 <= len(winner.secs) <= len(winner.raw_secs) - 2


def test_a_wrong_kernel_fails_and_the_next_fastest_wins():
    clock = DriftingClock(0, wrong=[0.001])
    contest = Contest(clock)
    outcomes = contest.run([0.009, 0.001, 0.003])
    assert [str(outcome.error or "") for outcome in outcomes] == ["", "wrong output", ""]
    assert (contest.best, clock.checked) == (0.003, [0.001, 0.003])


def test_a_lucky_stored_time_does_not_shield_the_old_best():
    contest = Contest(DriftingClock(0))
    contest.restore(0.002, stored_secs=0.0005)
    (winner,) = contest.run([0.0016])
    assert contest.best == 0.0016
    assert statistics.fmean(winner.secs) == pytest.approx(0.0004, rel=0.04)
