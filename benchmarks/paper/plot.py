"""The paper's figure: a model's latency and its search time against its number of tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import isclose
from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.paper.model_pair import OURS, THEIRS, ModelPair

_STYLES = {THEIRS: {"color": "#e69f00", "marker": "s"}, OURS: {"color": "#0072b2", "marker": "o"}}
_COLUMNS = (
    (ModelPair.latency, 1000, "latency (ms)", "times faster"),
    (ModelPair.search_secs, 1 / 60, "search time (min)", "times less search time"),
)


def _labels(pairs: Sequence[ModelPair], ratios: Sequence[float]) -> dict[tuple[int, float], str]:
    """Models that share their tasks fall on one spot, and get one label."""
    names: dict[tuple[int, float], list[str]] = {}
    for pair, ratio in zip(pairs, ratios, strict=True):
        near = (at for at in names if at[0] == pair.tasks and isclose(at[1], ratio, rel_tol=0.02))
        names.setdefault(next(near, (pair.tasks, ratio)), []).append(pair.model)
    return {where: ", ".join(models) for where, models in names.items()}


def plot(pairs: Sequence[ModelPair], path: Path) -> None:
    """Above are both strategies' figures, and below their ratios."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    grid, tasks = figure.subplots(2, 2, sharex=True), [pair.tasks for pair in pairs]
    for (above, below), (secs, scale, quantity, gain) in zip(grid.T, _COLUMNS, strict=True):
        theirs, ours = ([scale * secs(pair, name) for pair in pairs] for name in (THEIRS, OURS))
        above.vlines(tasks, theirs, ours, color="#bbbbbb", linewidth=1, zorder=0)
        for name, values in (THEIRS, theirs), (OURS, ours):
            above.scatter(tasks, values, s=24, label=f'"{name}"', **_STYLES[name])
        above.set(ylabel=quantity, yscale="log")
        above.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        above.yaxis.set_major_formatter("{x:g}")
        above.yaxis.set_minor_formatter(ticker.NullFormatter())
        ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
        below.axhline(1, color=_STYLES[THEIRS]["color"], linewidth=1)
        below.scatter(tasks, ratios, s=24, **_STYLES[OURS])
        for where, label in _labels(pairs, ratios).items():
            below.annotate(label, where, (4, 2), textcoords="offset points", fontsize=7)
        below.set(xlabel="tasks", ylabel=f'"{OURS}": {gain}', xlim=(0, 1.2 * max(tasks)))
    grid[0, 0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
