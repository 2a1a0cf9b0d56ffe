"""Belief and bandit, on made-up curves."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet.scheduler.arm import Arm
from tvm_droplet.scheduler.bandit import Bandit
from tvm_droplet.scheduler.batch_size import BatchSizer
from tvm_droplet.scheduler.belief import Belief, last_segment
from tvm_droplet.scheduler.selection import RULES


def curve(secs, half_way, steepness=1.0):
    return 1 / (1 + (secs / half_way) ** -steepness)


def play(curves, calls, batches, rule="ucb", patience=1000, persist=False, secs=None):
    """Each curve gives a task's speed after some seconds of tuning."""
    arms = [Arm(count, flop=1.0) for count in calls]
    bandit = Bandit(arms, RULES[rule], slot_secs=2, patience=patience, persist=persist, seed=0)
    order = []
    while len(order) < batches and (task := bandit.choose()) is not None:
        speed, cost = curves[task](arms[task].secs + 1), secs[task] if secs else 1
        arms[task].record(cost, 8, 1 / speed if speed else math.inf)
        order.append(task)
    return order


@pytest.mark.parametrize(("half_way", "steepness"), [(2, 1), (6, 1.5), (10, 0.7)])
def test_the_posterior_covers_the_true_curve(half_way, steepness):
    secs, rng = np.arange(8.0, 21), np.random.default_rng(0)
    belief = Belief(secs, curve(secs, half_way, steepness), 2.5, rng)
    low, high = np.quantile(belief.forecast(20), [0.025, 0.975])
    assert 1 <= low <= curve(40, half_way, steepness) / curve(20, half_way, steepness) <= high
    assert high - low < 0.3


def test_a_rising_curve_promises_more_than_a_flat_one():
    secs, rng = np.arange(5.0, 15), np.random.default_rng(0)
    rising, flat = (Belief(secs, speeds, 2.5, rng) for speeds in (curve(secs, 8), np.ones(10)))
    assert rising.expected_improvement(5) > 5 * flat.expected_improvement(5)


def test_a_jump_starts_a_new_segment():
    assert last_segment([1, 1.1, 1.15, 1.5, 1.55]) == 3
    assert last_segment([1, 1.1, 1.2]) == 0


def test_sampling_is_seeded_and_leaves_the_global_generator_alone():
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first, second = (Belief([1, 2], [1, 1.1], 2, np.random.default_rng(3)) for _ in range(2))
    assert first.expected_improvement(1) == second.expected_improvement(1)
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


@pytest.mark.parametrize("rule", RULES)
def test_the_task_with_most_to_gain_gets_most_slots(rule):
    curves = [lambda _: 0.3, lambda secs: curve(secs, 10), lambda _: 1.0]
    order = play(curves, [1, 1, 1], 40, rule)
    assert order.count(1) > max(order.count(0), order.count(2)) + 5


def test_of_two_flat_tasks_of_one_cost_the_one_far_from_the_peak_gets_more():
    order = play([lambda _: 1.0, lambda _: 0.5], [2, 1], 40)
    assert order.count(1) > 2 * order.count(0)


def test_a_task_weighs_what_the_clock_says_and_a_busy_one_is_passed_over():
    arms = [Arm(1, flop=secs, clock_secs=secs) for secs in (1.0, 3.0)]
    for arm, stored in zip(arms, (2.0, 1.5), strict=True):
        arm.record(1, 8, stored)
    bandit = Bandit(arms, RULES["ucb"], slot_secs=2, patience=99, persist=True, seed=0)
    assert [bandit.choose(busy) for busy in ([], [1], [0, 1])] == [1, 0, None]


def test_calls_weigh_the_gain():
    order = play([lambda secs: curve(secs, 5)] * 2, [1, 10], 30)
    assert order.count(1) > 2 * order.count(0)


def test_coverage_comes_first_and_the_heaviest_first():
    curves = [lambda _: 1.0, lambda secs: float(secs > 2), lambda _: 1.0]
    assert play(curves, [1, 9, 3], 5) == [1, 2, 0, 1, 1]


def test_tasks_that_stop_improving_leave_unless_told_to_persist():
    curves = [lambda _: 1.0] * 2
    assert sorted(play(curves, [1, 5], 100, patience=24)) == [0] * 4 + [1] * 4
    later = play(curves, [1, 5], 40, patience=24, persist=True)[8:]
    assert later[0] == 1 and later.count(1) > 3 * later.count(0)


def planned(arm, **changes):
    quota = BatchSizer(builders=2)
    quota.plan(
        arm, **{"uncovered": 0, "trials_left": 99, "secs_left": 99, "slot_secs": 3, **changes}
    )
    return quota.trials


def test_a_batch_is_sized_by_the_cost_of_its_trials_and_the_time_left():
    cheap, dear = Arm(1, 1, secs=1, trials=10), Arm(1, 1, secs=10, trials=10)
    assert (planned(cheap), planned(dear), planned(cheap, secs_left=0.45)) == (8, 2, 4)


@given(st.integers(0, 300), st.integers(1, 300), st.floats(-5, 1e6), st.floats(0, 100))
def test_a_quota_leaves_a_trial_for_every_uncovered_task(uncovered, left, secs_left, spent):
    arm = Arm(1, 1, secs=spent, trials=8)
    trials = planned(arm, uncovered=uncovered, trials_left=left, secs_left=secs_left)
    assert 1 <= trials <= max(1, left // max(uncovered, 1))
