"""Latency against tuning time, and a model's profile and latency against size."""

import io
from itertools import groupby

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..search.batch import DESCENT, EXPLORATION
from ..workdir.profile import Profile
from ..workdir.trial_log import Trial
from . import units
from .history import RunHistory
from .mixtures import Offer

_COLOURS = {EXPLORATION: "#e69f00", DESCENT: "#0072b2"}
_MOST_BARS = 24
_OTHER = "#777777"
_SLOWEST_SHOWN = 5  # times the best
_LEAST_ERROR = 1e-8  # where a point without any is drawn


class _NotebookFigure(Figure):
    """Shows itself in a notebook without pyplot, and so without its global state."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def latency_figure(history: RunHistory) -> Figure:
    figure = _NotebookFigure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel("tuning time (s)" if history.is_timed else "trials")
    axes.set_ylabel("latency" if len(history.tasks) == 1 else "latency of the tuned tasks")
    axes.spines[["top", "right"]].set_visible(False)
    curve = history.latency_curve()
    if not curve:
        axes.text(0.5, 0.5, "no successful trial yet", ha="center", transform=axes.transAxes)
        return figure
    times, latencies = list(curve), list(curve.values())
    axes.step(times, latencies, where="post", color="black", linewidth=1.5, label="best so far")
    _mark_phases(axes, history.trials)
    top = 1.1 * max(latencies)
    if len(history.tasks) == 1:
        measured = [trial for trial in history.trials if trial.secs]
        secs = [history.tasks[0].entry.calls * (trial.secs or 0) for trial in measured]
        colours = [_COLOURS.get(trial.phase, _OTHER) for trial in measured]
        times_of = [trial.instant for trial in measured]
        axes.scatter(times_of, secs, s=9, c=colours, alpha=0.7, linewidths=0, rasterized=True)
        top = 1.1 * min(max(secs), _SLOWEST_SHOWN * latencies[-1])
    axes.set_xlim(left=0)
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(_latency_ticks())
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def profile_figure(profile: Profile) -> Figure:
    kernels = profile.kernels[:_MOST_BARS][::-1]
    figure = _NotebookFigure(figsize=(8, 1.1 + 0.26 * len(kernels)), layout="constrained")
    axes, rows = figure.add_subplot(), range(len(kernels))
    axes.barh(rows, [kernel.secs for kernel in kernels], color="#cccccc", label="measured")
    bounds = [kernel.bound(profile.limits) for kernel in kernels]
    for kind, colour in zip(("bandwidth", "arithmetic"), _COLOURS.values(), strict=True):
        least = [secs if own == kind else 0.0 for own, secs in bounds]
        axes.barh(rows, least, 0.45, color=colour, label=f"at the limit of {kind}")
    axes.set_yticks(rows, [kernel.name[-48:] for kernel in kernels], fontsize=8, parse_math=False)
    axes.xaxis.set_major_formatter(_latency_ticks())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def size_figure(profile: Profile) -> Figure:
    sweeps = [list(group) for _, group in groupby(profile.by_size, key=lambda x: x.dimension)]
    figure = _NotebookFigure(figsize=(8, 3), layout="constrained")
    for axes, calls in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps, strict=True):
        sizes = [call.sizes[call.dimension] for call in calls]
        axes.plot(sizes, [call.secs for call in calls], "o-", color=_COLOURS[DESCENT])
        axes.set_xscale("symlog", linthresh=1)  # a cache may be empty
        axes.set_yscale("log")
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xlabel(calls[0].dimension, parse_math=False)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: units.latency(x)))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def error_figure(offers: list[Offer], exact_secs: float, tolerance: float | None) -> Figure:
    figure = _NotebookFigure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for is_best, label in (False, "tried"), (True, "the fastest for some tolerance"):
        own = [offer for offer in offers if offer.is_best == is_best]
        colour = _COLOURS[DESCENT] if is_best else _OTHER
        errors = [max(offer.error, _LEAST_ERROR) for offer in own]
        axes.scatter(errors, [offer.secs for offer in own], c=colour, s=22, label=label)
    axes.axhline(exact_secs, color="black", linewidth=1, label="float32")
    if tolerance:
        axes.axvline(tolerance, color=_COLOURS[EXPLORATION], linestyle="--", label="the tolerance")
    axes.set_xscale("log")
    axes.set_xlabel("the largest relative error on the search's examples")
    axes.set_ylabel("latency")
    axes.set_ylim(bottom=0, top=1.1 * exact_secs)
    axes.yaxis.set_major_formatter(_latency_ticks())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _latency_ticks() -> ticker.Formatter:
    return ticker.FuncFormatter(lambda secs, _: units.latency(secs) if secs else "0")


def _mark_phases(axes: Axes, trials: list[Trial]) -> None:
    spans: dict[str, list[tuple[float, float]]] = {phase: [] for phase in _COLOURS}
    start = 0.0
    for phase, stretch in groupby(trials, key=lambda trial: trial.phase):
        end = max(trial.time for trial in stretch)
        spans.get(phase, []).append((start, end - start))
        start = end
    for phase, bars in spans.items():
        if bars:
            axes.broken_barh(
                bars,
                (0, 1),
                transform=axes.get_xaxis_transform(),
                label=phase,
                color=_COLOURS[phase],
                alpha=0.14,
                linewidth=0,
                rasterized=True,
            )
