"""`tune()` without one of its mechanisms. Each function changes the package in this process."""

from __future__ import annotations

from typing import Any

from tvm_droplet.search import history, space
from tvm_droplet.tuner import budget, design_spaces


def descent() -> None:
    """All trials go to exploration."""
    budget.Budget.explore_trials = lambda *_: 1 << 20


def surrogate() -> None:
    """Neighbours are tried in their own order, and starts as they are drawn."""

    def unranked(self: history.History, points: list[Any], _: Any) -> list[Any]:
        return [point for point in dict.fromkeys(points) if point not in self.claimed]

    history.History.rank = unranked


def plans() -> None:
    """Only MetaSchedule's design spaces are searched."""
    design_spaces.stages_of = space.stages_of = lambda _: []


MECHANISMS = {remove.__name__: remove for remove in (descent, surrogate, plans)}
