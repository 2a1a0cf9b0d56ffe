"""Whole models against MetaSchedule. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse

from libraries import FOLDER, Tuned, model_file
from retiming import libraries_in_turns
from runs import forget
from tables import header, row

from tvm_droplet.measure.libraries import Comparison, compare
from tvm_droplet.zoo.built import BUILDERS
from tvm_droplet.zoo.models import MODELS

SHIPPED = [name for name in MODELS if name not in (*BUILDERS, "googlenet")]  # it has two names
SHORT_TRIALS = 16
TIMING_SECS = 20.0
STOCK_TIMINGS = 3
LATENCY_COLUMNS = "tasks tuned", "trials", "ours (alone)", "ONNX Runtime (alone)", "ratio"


def _for_minutes(model: str, minutes: int) -> Tuned:
    return Tuned(model, f"droplet,minutes={minutes}").by_command("--time", f"{minutes}m")


def _timed(run: Tuned) -> Comparison:
    return compare(run.library, model_file(run.model), duration=TIMING_SECS)


def _latency_row(label: str, run: Tuned) -> float:
    timed = _timed(run)
    row(
        *(label, f"{run.tuned_tasks} of {len(run.tasks)}", run.trials),
        f"{1000 * timed.secs:.1f} ms ({1000 * timed.secs_alone:.1f})",
        f"{1000 * timed.onnxruntime_secs:.1f} ms ({1000 * timed.onnxruntime_secs_alone:.1f})",
        f"{timed.ratio:.2f}",
    )
    return timed.ratio


def stock(_: argparse.Namespace) -> None:
    ours = _for_minutes("resnet18", 2)
    theirs = Tuned("resnet18", "stock,minutes=10").by_metaschedule("--stock", 600)
    header("model", *LATENCY_COLUMNS)
    _latency_row(f"resnet18, stock MetaSchedule for {theirs.wall_secs:.0f} s", theirs)
    header("in turns: ours after 2 min", "stock MetaSchedule", "faster model")
    for _timing in range(STOCK_TIMINGS):
        secs = libraries_in_turns({run: run.library for run in (ours, theirs)})
        cells = (f"{1000 * secs[run]:.1f} ms" for run in (ours, theirs))
        row(*cells, f"{secs[theirs] / secs[ours]:.2f}x")


def graphs(options: argparse.Namespace) -> None:
    """The command fails unless the library agrees with ONNX Runtime."""
    header("compiled and verified", "tasks", "tuned")
    for model in options.models or SHIPPED:
        run = Tuned(model, f"droplet,trials={SHORT_TRIALS}").by_command("--trials", SHORT_TRIALS)
        row(model, len(run.tasks), run.tuned_tasks)


def main() -> None:
    figures = {f.__name__: f for f in (stock, graphs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, "minilm"], help="some of a figure's"
    )
    parser.add_argument("--fresh", action="store_true", help="run our side again; keep the peers")
    options = parser.parse_args()
    if options.fresh:
        forget(FOLDER, *(f"{model}/droplet,*" for model in options.models or ["*"]))
    for name in options.figures:
        figures[name](options)


if __name__ == "__main__":
    main()
