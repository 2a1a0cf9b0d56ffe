"""A model's latency in the course of its tuning."""

import math
from collections.abc import Sequence

#: When each of a task's successive winners was found, and the seconds of its calls.
TaskProgress = Sequence[tuple[float, float]]


def total_at(moment: float, tasks: Sequence[TaskProgress]) -> float:
    """With each task's latest winner, which timing it again may have shown to be no gain."""
    return sum([math.inf, *(secs for at, secs in task if at <= moment)][-1] for task in tasks)


def first_time_within(goal_secs: float, tasks: Sequence[TaskProgress]) -> float | None:
    moments = sorted(at for task in tasks for at, _ in task)
    return next((at for at in moments if total_at(at, tasks) <= goal_secs), None)
