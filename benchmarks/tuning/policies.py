"""Ways to share tuning time among tasks, replayed on recorded curves. Nothing here is timed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from tvm_droplet.scheduler.arm import Arm
from tvm_droplet.scheduler.bandit import Bandit
from tvm_droplet.scheduler.batch_size import BatchSizer
from tvm_droplet.scheduler.selection import RULES

MARGIN = 1.03
BUILDERS = 2
BATCH = BatchSizer(
    BUILDERS
).full_batch  # the peers'; MetaSchedule's own 64 would be half of a curve


@dataclass(frozen=True)
class Curve:
    calls: float
    flop: float
    secs: Sequence[float]  # that each trial took
    latencies: Sequence[float]  # of each trial that became the task's best; otherwise infinite

    @property
    def start(self) -> float:
        """What a task counts as before its turn, which favours the policies that leave it long."""
        return next(latency for latency in self.latencies if latency < math.inf)

    @property
    def final(self) -> float:
        return min(self.latencies)


# A policy yields each next task, with a number of trials. It sees the arms change as they run.
Turns = Iterator[tuple[int, int]]
Policy = Callable[[list[Arm], np.random.Generator], Turns]


def secs_to_converge(curves: Sequence[Curve], policy: Policy, seed: int) -> float:
    """The tuning time until the model is within `MARGIN` of its latency with every curve spent.

    The seed also orders the tasks, as MetaSchedule's extraction does by their hashes.
    """
    rng = np.random.default_rng(seed)
    curves = [curves[i] for i in rng.permutation(len(curves))]
    arms = [Arm(curve.calls, curve.flop) for curve in curves]
    goal = MARGIN * sum(curve.calls * curve.final for curve in curves)
    for task, trials in policy(arms, rng):
        arm, curve = arms[task], curves[task]
        batch = slice(arm.trials, arm.trials + trials)
        arm.record(sum(curve.secs[batch]), len(curve.secs[batch]), min(curve.latencies[batch]))
        arm.closed = arm.trials == len(curve.secs)
        if (
            sum(c.calls * min(c.start, a.latency) for c, a in zip(curves, arms, strict=True))
            <= goal
        ):
            return sum(arm.secs for arm in arms)
    return math.inf


def oracle_secs(curves: Sequence[Curve]) -> float:
    """The least time that any policy could take: one prefix of each curve, as a knapsack."""
    owners, secs, costs = [], [], []
    for task, curve in enumerate(curves):
        for trials, latency in enumerate([curve.start, *curve.latencies]):
            if latency < math.inf:
                owners.append(task)
                secs.append(sum(curve.secs[:trials]))
                costs.append(curve.calls * latency)
    final = sum(curve.calls * curve.final for curve in curves)
    one_each = optimize.LinearConstraint(np.equal.outer(range(len(curves)), owners), 1, 1)
    fast_enough = optimize.LinearConstraint(np.array(costs) / final, ub=MARGIN)
    return optimize.milp(secs, integrality=1, constraints=[one_each, fast_enough]).fun


def sequential(arms: list[Arm], rng: np.random.Generator) -> Turns:
    for task, arm in enumerate(arms):
        while not arm.closed:
            yield task, BATCH


def at_random(patience: float = math.inf) -> Policy:
    def policy(arms: list[Arm], rng: np.random.Generator) -> Turns:
        while pool := _pool(arms, patience):
            yield int(rng.choice(pool)), BATCH

    return policy


def round_robin(patience: float = math.inf) -> Policy:
    def policy(arms: list[Arm], rng: np.random.Generator) -> Turns:
        while pool := _pool(arms, patience):
            yield from ((task, BATCH) for task in pool)

    return policy


def by_flops(arms: list[Arm], rng: np.random.Generator) -> Turns:
    while pool := _pool(arms):
        yield min(pool, key=lambda i: (arms[i].secs + 1e-9) / (arms[i].calls * arms[i].flop)), BATCH


def gradient(arms: list[Arm], rng: np.random.Generator) -> Turns:
    """MetaSchedule's rule, with its window of 3 batches and its alpha of 0.2."""

    def score(arm: Arm) -> float:
        history = [latency for _, latency in arm.curve]
        if not history:
            return -math.inf
        lately = (history[-4] - history[-1]) / 3 if len(history) > 3 else 0.0
        return arm.calls * (0.2 * lately + 0.8 * history[-1] / len(history))

    yield from ((task, BATCH) for task in range(len(arms)))
    while pool := _pool(arms):
        yield max(pool, key=lambda i: score(arms[i])), BATCH


def dynatune(selection: str, slot_secs: float, patience: int) -> Policy:
    def policy(arms: list[Arm], rng: np.random.Generator) -> Turns:
        options = {"slot_secs": slot_secs, "patience": patience, "seed": rng.integers(2**31)}
        bandit, sizer = (
            Bandit(arms, RULES[selection], persist=True, **options),
            BatchSizer(BUILDERS),
        )
        plenty = {"trials_left": 1 << 30, "secs_left": math.inf}
        for task in iter(bandit.choose, None):
            sizer.plan(arms[task], uncovered=len(bandit.uncovered()), slot_secs=slot_secs, **plenty)
            yield task, sizer.trials

    return policy


def _pool(arms: list[Arm], patience: float = math.inf) -> list[int]:
    """Once every task has stopped early, all go on, as under `tune()`."""
    unspent = [i for i, arm in enumerate(arms) if not arm.closed]
    return [i for i in unspent if arms[i].trials_without_gain < patience] or unspent
