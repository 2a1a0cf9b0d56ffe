"""The rules that pick a task from the predicted gains."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from .arm import Arm

# The paper adds its bonus to a gain in milliseconds. Here it is a share of the task's own part of
# the latency, so that doubt about a light task is worth as little as the task.
_BONUS_SCALE = 0.005
_UCB_C = 2.0
_EPSILON = 0.05
_TEMPERATURE = 0.2  # as a share of the largest gain


class Gains(Protocol):
    """The fall in the model's latency from one more slot for a task."""

    def expected(self, task: int) -> float: ...
    def at_most(self, task: int) -> float:
        """A bound that costs no sampling."""


Rule = Callable[[Mapping[int, Arm], Gains, np.random.Generator], int]


def upper_confidence_bound(pool: Mapping[int, Arm], gains: Gains, rng: np.random.Generator) -> int:
    log_time = math.log(1 + sum(arm.slots for arm in pool.values()))
    bonus = {
        task: _BONUS_SCALE * arm.cost * math.sqrt(_UCB_C * log_time / max(arm.slots, 1))
        for task, arm in pool.items()
    }
    return _best(gains, bonus)


def epsilon_greedy(pool: Mapping[int, Arm], gains: Gains, rng: np.random.Generator) -> int:
    if rng.random() < _EPSILON:
        return int(rng.choice(list(pool)))
    return _best(gains, dict.fromkeys(pool, 0.0))


def softmax(pool: Mapping[int, Arm], gains: Gains, rng: np.random.Generator) -> int:
    expected = np.array([gains.expected(task) for task in pool])
    odds = np.exp((expected / max(expected.max(), 1e-30) - 1) / _TEMPERATURE)
    return int(rng.choice(list(pool), p=odds / odds.sum()))


RULES: dict[str, Rule] = {
    "ucb": upper_confidence_bound,
    "epsilon-greedy": epsilon_greedy,
    "softmax": softmax,
}


def _best(gains: Gains, bonus: Mapping[int, float]) -> int:
    """The largest gain plus bonus, without sampling the beliefs of tasks that cannot win."""
    best, best_index = -1, -math.inf
    for task in sorted(bonus, key=lambda task: -gains.at_most(task) - bonus[task]):
        if gains.at_most(task) + bonus[task] <= best_index:
            break
        index = gains.expected(task) + bonus[task]
        if index > best_index:
            best, best_index = task, index
    return best
