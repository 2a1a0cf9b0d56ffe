"""The report: one HTML file that needs nothing else."""

import base64
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from ..errors import InputError, cause
from ..measure.limits import limits_for
from ..runtime.dimensions import format_sizes
from ..workdir.json_lines import replace_file
from ..workdir.profile import KernelProfile
from . import units
from .accuracy import error_text
from .charts import error_figure, latency_figure, profile_figure, size_figure
from .history import RunHistory, TaskHistory
from .mixtures import offers_in
from .reading import read_history

_STAGES = {"search": "choosing schedules", "build": "building", "measure": "timing and checking"}


def write_report(folder: Path) -> Path:
    page, path = _render(read_history(folder)), folder / "report.html"
    try:
        replace_file(path, [page.encode("utf-8", "backslashreplace")])
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def _render(history: RunHistory) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(latency=units.latency, duration=units.duration, sizes=format_sizes)
    environment.filters.update(error=error_text)
    profile = history.model and history.model.profile
    errors = [str(trial.error) for trial in history.trials if trial.has_failed]
    examples = {_kind_of(error): error for error in reversed(errors)}
    counts = Counter(map(_kind_of, errors)).most_common()
    accuracy, mixtures = profile and profile.accuracy, history.model and history.model.mixtures
    offers, error_plot = offers_in(mixtures) if mixtures else [], None
    if mixtures and offers:
        tolerance = accuracy.tolerance if accuracy else None
        error_plot = _as_text(error_figure(offers, mixtures.secs, tolerance))
    return environment.get_template("page.html").render(
        run=history,
        trials=sum(len(task.log.trials) for task in history.tasks),
        plot=_as_text(latency_figure(history)),
        profile=profile,
        accuracy=accuracy,
        offers=[offer for offer in offers if offer.is_best],
        error_plot=error_plot,
        profile_plot=profile and _as_text(profile_figure(profile)),
        size_plot=profile and profile.by_size and _as_text(size_figure(profile)),
        latency=sum(task.cost for task in history.tasks),
        limits={task.entry.workload: _limit(task, history.threads_here) for task in history.tasks},
        tuning_secs=sum(task.log.tuning_secs for task in history.tasks),
        stages=_stages(history),
        given_up=sum(trial.error is not None for trial in history.trials) - len(errors),
        failures=[(count, examples[kind]) for kind, count in counts],
    )


def _limit(task: TaskHistory, threads: int | None) -> tuple[str, float] | None:
    """What limits a kernel on this machine, as measured now, and the share of that which it has."""
    if not (task.figures and threads and task.arguments):
        return None
    size = sum(argument.size for argument in task.arguments)
    limits = limits_for(size, task.figures.threads or threads)
    is_double = any(
        argument.dtype.endswith("64") for argument in task.arguments if argument.is_written
    )
    work = KernelProfile("", 1, 0.0, [], task.entry.flop * (2 if is_double else 1), size, 0)
    kind, secs = work.bound(limits)
    return kind, secs / task.figures.secs


def _as_text(figure: Any) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", dpi=150)
    return base64.b64encode(image.getvalue()).decode()


def _kind_of(error: str) -> str:
    """An error's gist, without the numbers and paths that differ between trials."""
    return re.sub(r"\S*/\S+|-?\b\d[\w.+-]*", "_", cause(error))[:160]


def _stages(history: RunHistory) -> dict[str, float]:
    if not history.is_timed:
        return {}
    secs = {
        label: sum(trial.spent.get(stage, 0.0) for trial in history.trials)
        for stage, label in _STAGES.items()
    }
    rest = max(trial.time for trial in history.trials) - sum(secs.values())
    return {**secs, "setting up, scheduling and storing": max(rest, 0.0)}
