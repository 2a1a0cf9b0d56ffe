"""The Droplet paper's experiment on its twenty models. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, task by task, so the same command resumes.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from subprocess import SubprocessError
from typing import TypeVar

from benchmarks.common.kept import forget
from benchmarks.common.tables import header, row
from benchmarks.paper.frameworks import FORMS, BesidePyTorch
from benchmarks.paper.model_pair import (
    FOLDER,
    MOST_TASKS,
    OURS,
    PAPER_BUDGET,
    STRATEGIES,
    THEIRS,
    ModelPair,
)
from benchmarks.paper.plot import plot
from tvm_droplet.zoo.built import BUILDERS

T = TypeVar("T")

MODELS = (
    *("alexnet", "googlenet", "inception_v3", "mnasnet", "mobilenetv2", "shufflenet", "squeezenet"),
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *(f"vgg{depth}" for depth in (11, 13, 16, 19)),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
)
TORCH_MODELS = "inception_v3", "mobilenetv2", "resnet18", "resnet34", "vgg11"
TRIALS_PER_TASK = 16


def _strategies_table(pairs: Sequence[ModelPair]) -> None:
    sides = (f'`"{name}"`' for name in STRATEGIES)
    header(
        "ms (search time, trials)", "tasks (FLOPs searched)", *sides, "faster model", "less time"
    )
    gains = []
    for pair in sorted(pairs, key=lambda pair: pair.tasks):
        gains.append([secs(THEIRS) / secs(OURS) for secs in (pair.latency, pair.search_secs)])
        cells = (_cell(pair, name) for name in STRATEGIES)
        tasks = f"{pair.tasks} ({pair.searched_share:.0%})"
        row(pair.model, tasks, *cells, *(f"{gain:.2f}x" for gain in gains[-1]))
    means = (f"**{geometric_mean(column):.2f}x**" for column in zip(*gains, strict=True))
    row(f"geometric mean of {len(pairs)}", "", "", "", *means)


def _cell(pair: ModelPair, strategy: str) -> str:
    notes = [f"{pair.search_secs(strategy):,.0f} s", f"{pair.total(strategy, 'trials'):,}"]
    if untuned := pair.total(strategy, "untuned"):
        notes.append(f"{untuned} task(s) left at the default schedule")
    return f"{1000 * pair.latency(strategy):.1f} ({', '.join(notes)})"


def _pytorch_table(runs: Sequence[BesidePyTorch]) -> None:
    versions = " and ".join(sorted({run.version for run in runs}))
    sides = (*(f'`"{name}"`' for name in STRATEGIES), "eager", "`torch.compile`")
    header(f"ms, PyTorch {versions}", *sides, "faster than eager", "than `torch.compile`")
    for run in runs:
        secs = run.facts
        cells = (f"{1000 * secs[side]:.1f}" for side in (*STRATEGIES, *FORMS))
        row(run.pair.model, *cells, *(f"{secs[form] / secs[OURS]:.2f}x" for form in FORMS))


def _survivors(ensure: Callable[[str], T], models: Iterable[str], failures: list[str]) -> list[T]:
    """One model's failure must not cost the hours of those that follow it."""
    runs = []
    for model in models:
        try:
            runs.append(ensure(model))
        except SubprocessError as error:
            print(error, file=sys.stderr)
            failures.append(model)
    return runs


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--trials-per-task",
        type=int,
        default=TRIALS_PER_TASK,
        help=f"for each of a model's {MOST_TASKS} heaviest; default: %(default)s",
    )
    budget.add_argument(
        "--paper-budget",
        action="store_true",
        help="10,000 trials for a model against K = 300 and N = 100 for a task; it takes days",
    )
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with PyTorch and onnx")
    parser.add_argument(
        "--torch-models",
        nargs="+",
        choices=BUILDERS,
        default=TORCH_MODELS,
        metavar="NAME",
        help=f"those of --models to time in PyTorch; default: {', '.join(TORCH_MODELS)}",
    )
    parser.add_argument("--plot", type=Path, default=FOLDER / "paper.png", metavar="FILE")
    parser.add_argument(
        "--fresh", action="store_true", help="forget our side of all models; keep evolution's"
    )
    options = parser.parse_args()
    if options.trials_per_task < 2:
        parser.error("a task needs at least 2 trials: one to explore, and one to descend")
    if options.torch and not shutil.which(options.torch):
        parser.error(f"cannot run {options.torch}")
    if options.torch and not set(options.models) & set(options.torch_models):
        parser.error("none of --torch-models is among --models")
    return options


def main() -> None:
    options, failures = _options(), list[str]()
    budget = PAPER_BUDGET if options.paper_budget else str(options.trials_per_task)
    if options.fresh:
        forget(FOLDER, "models", f"tasks/*/{OURS},*")
    pairs = _survivors(lambda name: ModelPair(name, budget).ensure(), options.models, failures)
    if pairs:
        _strategies_table(pairs)
        plot(pairs, options.plot)
        print(f"the plot is in {options.plot}", file=sys.stderr)
    chosen = [pair.model for pair in pairs if options.torch and pair.model in options.torch_models]
    if runs := _survivors(
        lambda name: BesidePyTorch(ModelPair(name, budget)).ensure(options.torch), chosen, failures
    ):
        _pytorch_table(runs)
    if failures:
        raise SystemExit(f"failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
