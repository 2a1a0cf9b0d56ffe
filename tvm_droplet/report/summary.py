"""A run's outcome, as the fields of ``--json`` and as text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..targets.target import describe_target
from ..tuner.interruption import ADVICE
from . import units


@dataclass(frozen=True)
class TaskSummary:
    name: str
    calls: float
    trials: int
    tuning_secs: float
    secs: float | None
    gflops: float | None
    speedup: float | None
    descent_gain: float | None
    verified: bool


@dataclass(frozen=True)
class Summary:
    workload: str
    work_dir: str
    target: dict[str, Any]
    interrupted: bool
    wall_secs: float
    trials: int
    failed_trials: int
    latency_secs: float | None
    tasks: list[TaskSummary]


def render(summary: Summary) -> str:
    threads = summary.target.get("num-cores")
    machine = describe_target(summary.target) + (f", {threads} thread(s)" if threads else "")
    effort = f"{summary.trials} trials in {units.duration(summary.wall_secs)}"
    effort += f", {summary.failed_trials} failed" * bool(summary.failed_trials)
    tuned = [task for task in summary.tasks if task.secs]
    lines = [f"{summary.workload} on {machine}: {effort}"]
    if len(summary.tasks) == 1 and tuned:
        lines += _one_kernel(tuned[0])
    elif tuned:
        lines += _table(tuned)
    if untuned := [task.name for task in summary.tasks if not task.secs]:
        lines.append(f"  untuned, with a default schedule: {', '.join(untuned)}")
    lines.append(f"  records in {summary.work_dir}")
    if summary.interrupted:
        lines.append(f"  {ADVICE}")
    return "\n".join(lines)


def _one_kernel(task: TaskSummary) -> list[str]:
    lines = [f"  best      {units.latency(task.secs or 0)}, {task.gflops:.1f} GFLOP/s"]
    if task.speedup:
        lines.append(f"  speed-up  {task.speedup:.1f}x over the unscheduled kernel")
    if task.descent_gain:
        lines.append(f"  descent   {task.descent_gain:.2f}x over the best of exploration")
    if task.verified:
        lines.append("  verified  its output matches the unscheduled kernel's")
    return lines


def _table(tasks: list[TaskSummary]) -> list[str]:
    costs = {task.name: task.calls * (task.secs or 0) for task in tasks}
    latency, effort = sum(costs.values()), sum(task.tuning_secs for task in tasks) or 1.0
    rows = [("task", "calls", "trials", "of time", "of latency", "best", "GFLOP/s", "descent")]
    rows += [
        (
            *(task.name, f"{task.calls:g}", str(task.trials), f"{task.tuning_secs / effort:.0%}"),
            *(f"{costs[task.name] / latency:.0%}", units.latency(task.secs or 0)),
            *(f"{task.gflops:.1f}", f"{task.descent_gain or 1:.2f}x"),
        )
        for task in sorted(tasks, key=lambda task: -costs[task.name])
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in rows
    ]
    lines.append(f"  estimated latency of these tasks: {units.latency(latency)}")
    if all(task.verified for task in tasks):
        lines.append("  verified: each output matches the unscheduled kernel's")
    return lines
