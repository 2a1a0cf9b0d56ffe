"""The search against its peers: kernel speed and tuning time. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, groupby

import blas
import tvm
from matplotlib.figure import Figure
from retiming import Stage, best_schedule, in_turns
from runs import RUNS, SPECS, TARGET, THREADS, TuningRun
from suite import HELD_OUT, KERNELS
from tuners import CHECKPOINTS, TRIALS
from tvm.s_tir.analysis import estimate_tir_flops

from tvm_droplet.workdir.trial_log import read_trials
from tvm_droplet.workloads import make_kernel

STOCK = "stock,strategy=evolutionary"
QUICK_KERNEL = "batch_matmul"
MECHANISMS = ("fitted_starts", "ranking", "reshapes")
ROUNDS = 30

# A row is one tuner's runs. A figure's first row is the peer that the others are compared with.
Rows = dict[str, list[TuningRun]]


def tenth(kernel: str, seed: int) -> Rows:
    stock = TuningRun(kernel, STOCK, seed).ensure()
    ours = TuningRun(kernel, "tune,budget=tenth", seed).ensure(secs=stock.wall_secs / 10)
    return {"stock evolutionary": [stock], "tune(), a tenth of the time": [ours]}


def word(kernel: str, seed: int) -> Rows:
    stock = TuningRun(kernel, STOCK, seed).ensure()
    ours = TuningRun(kernel, "stock,strategy=droplet", seed).ensure()
    return {"stock evolutionary": [stock], 'strategy="droplet"': [ours]}


def refine(kernel: str, seed: int) -> Rows:
    """Both start on a copy of the stock run's records, and their time is what they add."""
    stock = TuningRun(kernel, STOCK, seed).ensure()
    post = TuningRun(kernel, "post_optimization", seed).ensure(after=stock)
    ours = TuningRun(kernel, "refine", seed).ensure(after=stock, secs=post.wall_secs / 2)
    return {
        "stock evolutionary": [stock],
        "then post_optimization": [post],
        "then refine()": [ours],
    }


def equal(kernel: str, seed: int) -> Rows:
    """A peer runs with two batch sizes, and its better result counts."""
    peers = {
        f"{name}, our parts": [
            TuningRun(kernel, f"warm,strategy={name},batch={batch}", seed).ensure()
            for batch in (16, 64)
        ]
        for name in ("evolutionary", "replay-trace")
    }
    return {**peers, "tune()": [TuningRun(kernel, "tune", seed).ensure()]}


def paper(kernel: str, seed: int) -> Rows:
    tuners = {
        "evolutionary, 2000 trials": "warm,strategy=evolutionary,trials=2000",
        "K = 300, N = 100": "warm,strategy=paper,trials=400",
    }
    return _rows(tuners, kernel, seed)


def knobs(kernel: str, seed: int) -> Rows:
    tuners = {f"K = {k}": f"variant,k={k}" for k in (8, 24, 48, 128)}
    tuners |= {f"K = 48, N = {n}": f"variant,k=48,n={n}" for n in (16, 48, 128)}
    return _rows({"tune()": "tune", **tuners}, kernel, seed)


def ablation(kernel: str, seed: int) -> Rows:
    tuners = {f"without {name}": f"variant,without={name}" for name in MECHANISMS}
    return _rows(
        {"tune()": "tune", "without descent": f"variant,k={TRIALS}", **tuners}, kernel, seed
    )


FIGURES = {
    figure.__name__: figure for figure in (tenth, word, refine, equal, paper, knobs, ablation)
}


def _rows(tuners: dict[str, str], kernel: str, seed: int) -> Rows:
    return {label: [TuningRun(kernel, tuner, seed).ensure()] for label, tuner in tuners.items()}


@cache
def _stage(kernel: str) -> tuple[Stage, float]:
    mod = tvm.IRModule({"main": make_kernel(SPECS[kernel])})
    return Stage(mod), estimate_tir_flops(mod)


def _gflops(kernel: str, schedules: dict, rounds: int = ROUNDS) -> dict:
    stage, flop = _stage(kernel)
    samplers = {key: stage.timer(mod).sample for key, mod in schedules.items()}
    return {key: flop / secs / 1e9 for key, secs in in_turns(samplers, rounds).items()}


def print_table(
    figure: Callable[[str, int], Rows], kernels: Iterable[str], seeds: list[int]
) -> None:
    # Every run ends before any re-timing, whose threads would go on spinning beside the next.
    planned = {kernel: [figure(kernel, seed) for seed in seeds] for kernel in kernels}
    labels = list(next(iter(planned.values()))[0])
    print(f"\n### {figure.__name__}: GFLOP/s (tuning time), {len(seeds)} seed(s)\n")
    print("| kernel |", " | ".join(labels), "|\n|---|" + "---|" * len(labels))
    means: dict[str, list[tuple[float, float]]] = {label: [] for label in labels}
    for kernel, by_seed in planned.items():
        runs = [run for rows in by_seed for row in rows.values() for run in row]
        speeds = _gflops(kernel, {run: best_schedule(run.folder) for run in runs})
        for label in labels:
            counted = [max(rows[label], key=speeds.get) for rows in by_seed]
            speed = statistics.geometric_mean(speeds[run] for run in counted)
            means[label].append(
                (speed, statistics.geometric_mean(run.wall_secs for run in counted))
            )
        cells = (
            f"{row[-1][0]:.{0 if row[-1][0] > 99 else 1}f} ({row[-1][1]:.0f} s)"
            for row in means.values()
        )
        print(f"| {kernel} |", " | ".join(cells), "|", flush=True)
    totals = [
        [statistics.geometric_mean(column) for column in zip(*row, strict=True)]
        for row in means.values()
    ]
    cells = (f"{speed / totals[0][0]:.2f}x ({secs / totals[0][1]:.2f}x)" for speed, secs in totals)
    print("| geometric mean, over the first column |", " | ".join(cells), "|")


def print_search_share(kernels: Iterable[str], seeds: list[int]) -> None:
    shares = {}
    for kernel in kernels:
        runs = [TuningRun(kernel, "tune,budget=tenth", seed) for seed in seeds]
        spent = sum(t.spent["search"] for run in runs for _, t in read_trials(run.folder) if t)
        shares[kernel] = spent / sum(run.wall_secs for run in runs)
    print("\nsearch, of tune()'s wall-clock:", ", ".join(f"{k} {v:.0%}" for k, v in shares.items()))


def plot(kernels: list[str], seed: int) -> None:
    """Each point is the run's winner so far, re-timed."""
    columns = min(len(kernels), 4)
    rows = -(-len(kernels) // columns)
    figure = Figure(figsize=(2.8 * columns + 0.5, 2.4 * rows + 0.6), layout="constrained")
    for number, kernel in enumerate(kernels, start=1):
        axes = figure.add_subplot(rows, columns, number, title=kernel, xscale="log")
        marks = {label: (run, _checkpoints(run)) for label, (run,) in tenth(kernel, seed).items()}
        schedules = {
            (label, secs): best_schedule(run.folder, records)
            for label, (run, points) in marks.items()
            for secs, records in points
        }
        speeds = _gflops(kernel, schedules, rounds=10)
        for (label, (_, points)), colour in zip(marks.items(), ("#777777", "#0072b2"), strict=True):
            curve = [(secs, speeds[label, secs]) for secs, _ in points]
            axes.step(
                *zip(*curve, strict=True), "o-", where="post", color=colour, ms=3, label=label
            )
        axes.set(xlim=(3, 700), ylim=(0, 1.1 * max(speeds.values())))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("tuning time (s)")
    figure.supylabel("GFLOP/s")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    figure.savefig(RUNS / "speed.png", dpi=90)
    print(f"\nplot: {RUNS / 'speed.png'}")


def _checkpoints(run: TuningRun) -> list[tuple[float, int]]:
    if (run.folder / CHECKPOINTS).exists():
        return json.loads((run.folder / CHECKPOINTS).read_text())
    times = [trial.time for _, trial in read_trials(run.folder) if trial]
    sizes = {secs: len(list(batch)) for secs, batch in groupby(times)}
    # The log's clock starts with tune(); what the process spent outside it counts first.
    points = list(
        zip(
            (secs + run.wall_secs - times[-1] for secs in sizes),
            accumulate(sizes.values()),
            strict=True,
        )
    )
    return [points[i] for i in sorted({0, 1, 3, 7, len(points) - 1}) if i < len(points)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--figures", nargs="+", choices=[*FIGURES, "blas"], default=["tenth", "blas"]
    )
    parser.add_argument("--kernels", nargs="+", choices=SPECS, default=list(KERNELS))
    parser.add_argument("--held-out", action="store_const", dest="kernels", const=list(HELD_OUT))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--quick", action="store_true", help=f"the first figure, on {QUICK_KERNEL}")
    parser.add_argument("--fresh", action="store_true", help="run our side again; keep the peers")
    options = parser.parse_args()
    if options.quick:
        options.figures, options.kernels, options.seeds = ["tenth"], [QUICK_KERNEL], [1]
    for pattern in (
        ("tune*", "variant*", "refine*", "*droplet*", "*paper*") if options.fresh else ()
    ):
        for kernel in options.kernels:
            for folder in (RUNS / kernel).glob(pattern):
                shutil.rmtree(folder)
    print(f"{TARGET.attrs['mcpu']}, {THREADS} threads, TVM {tvm.__version__}")
    for name in options.figures:
        if name == "blas":
            blas.print_table(options.seeds[0])
        else:
            print_table(FIGURES[name], options.kernels, options.seeds)
        if name == "tenth":
            print_search_share(options.kernels, options.seeds)
            plot(options.kernels, options.seeds[0])


if __name__ == "__main__":
    main()
