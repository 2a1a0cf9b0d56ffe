"""A run's outcome, as the fields of ``--json`` and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..runtime.dimensions import format_sizes
from ..runtime.metadata import Accuracy
from ..targets.config import TargetConfig
from ..targets.target import describe_target
from ..workdir.trial_log import TaskLog
from . import units
from .accuracy import accuracy_lines

ADVICE = "interrupted: run the same again to go on, or with 0 trials to export what is stored"
_SETTLED = "stopped early: more time is not expected to help (--keep-going uses all of it)"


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
    gain_over_untuned: float | None


@dataclass(frozen=True)
class ModelSummary:
    """Whole calls, timed in turns."""

    secs: float
    untuned_secs: float
    onnxruntime_secs: float | None
    steps: int
    descent_gain: float
    sizes: dict[str, int] = field(default_factory=dict)  # of the dimensions that have ranges
    error: float | None = None  # of their ratios, as a share, if this run has timed them


@dataclass(eq=False)
class Summary:
    workload: str
    work_dir: str
    target: TargetConfig
    interrupted: bool
    wall_secs: float
    trials: int
    failed_trials: int
    latency_secs: float | None
    tasks: list[TaskSummary]
    gain_over_untuned: float | None
    model: ModelSummary | None
    settled: bool  # it ended early, since more time was not expected to help
    accuracy: Accuracy | None  # with a tolerance


@dataclass
class TaskTimes:
    """What a run knows of a task beyond its records. Each gain was timed in turns in this run."""

    log: TaskLog
    earlier_secs: float | None = None  # stored before this run
    secs: float | None = None  # of its best, at the end
    is_verified: bool = False
    speedup: float | None = None
    descent_gain: float | None = None
    gain_over_untuned: float | None = None


def summarise(
    name: str, calls: float, flop: float, times: TaskTimes, stored_secs: float | None
) -> TaskSummary:
    log = times.log
    secs = stored_secs and (times.secs or log.clock_secs or stored_secs)
    return TaskSummary(
        *(name, calls, len(log.trials), log.tuning_secs, secs),
        gflops=flop / secs / 1e9 if secs else None,
        speedup=times.speedup,
        descent_gain=times.descent_gain,
        verified=times.is_verified,
        gain_over_untuned=times.gain_over_untuned,
    )


def gain_over_untuned(tasks: list[TaskSummary]) -> float | None:
    """Of the tasks that have such a gain, each weighted by its latency."""
    costs = [
        (x.calls * x.secs, x.gain_over_untuned) for x in tasks if x.secs and x.gain_over_untuned
    ]
    return (
        sum(cost * gain for cost, gain in costs) / sum(cost for cost, _ in costs) if costs else None
    )


def describe_machine(target: TargetConfig) -> str:
    threads = target.get("num-cores")
    return describe_target(target) + (f", {threads} thread(s)" if threads else "")


def render(summary: Summary) -> str:
    effort = f"{summary.trials} trials in {units.duration(summary.wall_secs)}"
    if summary.failed_trials:
        effort += f", {summary.failed_trials} failed"
    tuned = [task for task in summary.tasks if task.secs]
    lines = [f"{summary.workload} on {describe_machine(summary.target)}: {effort}"]
    lines += _whole_model(summary.model) if summary.model else []
    lines += accuracy_lines(summary.accuracy) if summary.accuracy else []
    if len(summary.tasks) == 1 and tuned:
        lines += _one_kernel(tuned[0])
    elif tuned:
        lines += _table(tuned)
    if untuned := [task.name for task in summary.tasks if not task.secs]:
        lines.append(f"  untuned, with a default schedule: {', '.join(untuned)}")
    if summary.settled:
        lines.append(f"  {_SETTLED}")
    lines.append(f"  records in {summary.work_dir}")
    if summary.interrupted:
        lines.append(f"  {ADVICE}")
    return "\n".join(lines)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table, with a name and then numbers in each row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in rows
    ]


def _whole_model(model: ModelSummary) -> list[str]:
    line = f"  latency   {units.latency(model.secs)}; untuned {units.latency(model.untuned_secs)}"
    if theirs := model.onnxruntime_secs:
        line += f"; ONNX Runtime {units.latency(theirs)} ({model.secs / theirs:.2f} of its time)"
    if model.error:
        line += f"; each within {math.ceil(100 * model.error)}%"
    if model.sizes:
        line += f", at {format_sizes(model.sizes)}"
    steps = f"  model     {model.descent_gain:.2f}x from {model.steps} step(s) of its own descent"
    return [line, steps] if model.steps else [line]


def _one_kernel(task: TaskSummary) -> list[str]:
    lines = [f"  best      {units.latency(task.secs or 0)}, {task.gflops:.1f} GFLOP/s"]
    if task.speedup:
        lines.append(f"  speed-up  {task.speedup:.1f}x over the unscheduled kernel")
    if task.gain_over_untuned:
        lines.append(f"  tuning    {task.gain_over_untuned:.2f}x over the untuned library")
    if task.descent_gain:
        lines.append(f"  descent   {task.descent_gain:.2f}x over the best of exploration")
    if task.verified:
        lines.append("  verified  its output matches the unscheduled kernel's")
    return lines


def _table(tasks: list[TaskSummary]) -> list[str]:
    costs = {task.name: task.calls * (task.secs or 0) for task in tasks}
    latency, effort = sum(costs.values()), sum(task.tuning_secs for task in tasks) or 1.0
    rows = [("task", "calls", "trials", "of time", "of latency", "best", "GFLOP/s", "gain")]
    rows += [
        (
            *(
                task.name,
                f"{round(task.calls, 2):g}",
                str(task.trials),
                f"{task.tuning_secs / effort:.0%}",
            ),
            *(f"{costs[task.name] / latency:.0%}", units.latency(task.secs or 0)),
            *(f"{task.gflops:.1f}", f"{gain:.2f}x" if (gain := task.gain_over_untuned) else ""),
        )
        for task in sorted(tasks, key=lambda task: -costs[task.name])
    ]
    lines = aligned(rows)
    lines.append(f"  estimated latency of these tasks: {units.latency(latency)}")
    if overall := gain_over_untuned(tasks):
        lines.append(f"  in them, tuning gains {overall:.2f}x over the untuned library")
    if all(task.verified for task in tasks):
        lines.append("  verified: each output matches the unscheduled kernel's")
    return lines
