"""The search against its peers: kernel speed and tuning time. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable
from itertools import accumulate, groupby, product

import blas
import numpy as np
import tvm
from matplotlib.figure import Figure
from retiming import Stage, best_schedule
from runs import RUNS, SPECS, TARGET, THREADS, TuningRun, forget
from scipy.stats import gmean
from suite import HELD_OUT, KERNELS
from tables import header, row
from tuners import CHECKPOINTS
from tvm.s_tir.analysis import estimate_tir_flops

from tvm_droplet.measure.turns import in_turns
from tvm_droplet.workdir.trial_log import read_trials
from tvm_droplet.zoo.kernels import make_kernel

STOCK = "stock,strategy=evolutionary"
QUICK_KERNEL = "batch_matmul"
MECHANISMS = ("fitted_starts", "ranking", "own_spaces")
# For the knobs and the ablation: a lone kernel's trials in 20 s, and a task's in a hurried model.
STUDY_TRIALS, FEW_TRIALS = 96, 32
# Other tenants slow schedules unequally for a minute at a time, so each pass takes all kernels.
PASSES, ROUNDS = 5, 15

# Each tuner's runs, of which the best counts. The others are compared with a figure's first.
Rows = dict[str, list[TuningRun]]


def tenth(kernel: str, seed: int) -> Rows:
    stock = TuningRun(kernel, STOCK, seed).ensure()
    ours = TuningRun(kernel, "tune,budget=tenth", seed).ensure(secs=stock.wall_secs / 10)
    return {"stock evolutionary": [stock], "tune(), a tenth of the time": [ours]}


def strategy(kernel: str, seed: int) -> Rows:
    tuners = {"stock evolutionary": STOCK, 'strategy="droplet"': "stock,strategy=droplet"}
    return _rows(tuners, kernel, seed)


def post(kernel: str, seed: int) -> Rows:
    """`post_optimization` starts on a copy of the stock run's records: its time is what it adds."""
    rows = strategy(kernel, seed)
    after = TuningRun(kernel, STOCK, seed)
    added = TuningRun(kernel, "post_optimization", seed).ensure(after=after)
    return rows | {"stock, then post_optimization": [added]}


def refine(kernel: str, seed: int) -> Rows:
    """Both start on a copy of the stock run's records, and their time is what they add."""
    stock = TuningRun(kernel, STOCK, seed).ensure()
    peer = TuningRun(kernel, "post_optimization", seed).ensure(after=stock)
    ours = TuningRun(kernel, "refine", seed).ensure(after=stock, secs=peer.wall_secs / 2)
    return {
        "stock evolutionary": [stock],
        "then post_optimization": [peer],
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
    return peers | _rows({"droplet, our parts": "warm,strategy=droplet,batch=16"}, kernel, seed)


def paper(kernel: str, seed: int) -> Rows:
    tuners = {
        "evolutionary, 2000 trials": "warm,strategy=evolutionary,trials=2000",
        "K = 300, N = 100": "warm,strategy=paper,trials=400",
    }
    return _rows(tuners, kernel, seed)


def knobs(kernel: str, seed: int) -> Rows:
    variants = {f"K = {k}": f"k={k}" for k in (8, 32, 64)}
    variants |= {f"N = {n}": f"n={n}" for n in (16, 40, 80)}
    return _study(variants, kernel, seed, STUDY_TRIALS)


def ablation(kernel: str, seed: int, trials: int = STUDY_TRIALS) -> Rows:
    variants = {f"without {name.replace('_', ' ')}": f"without={name}" for name in MECHANISMS}
    return _study({"without descent": f"k={trials}", **variants}, kernel, seed, trials)


def short_ablation(kernel: str, seed: int) -> Rows:
    return ablation(kernel, seed, FEW_TRIALS)


FIGURES = {
    figure.__name__: figure
    for figure in (tenth, strategy, post, refine, equal, paper, knobs, ablation, short_ablation)
}


def _rows(tuners: dict[str, str], kernel: str, seed: int) -> Rows:
    return {label: [TuningRun(kernel, tuner, seed).ensure()] for label, tuner in tuners.items()}


def _study(variants: dict[str, str], kernel: str, seed: int, trials: int) -> Rows:
    default = f"variant,trials={trials}"
    tuners = {label: f"{default},{change}" for label, change in variants.items()}
    return _rows({"tune()": default, **tuners}, kernel, seed)


def _gflops(kernel: str, schedules: dict, rounds: int = ROUNDS) -> dict:
    unscheduled = tvm.IRModule({"main": make_kernel(SPECS[kernel])})
    stage, flop = Stage(unscheduled), estimate_tir_flops(unscheduled)
    samplers = {key: stage.timer(mod).sample for key, mod in schedules.items()}
    return {key: flop / secs / 1e9 for key, secs in in_turns(samplers, rounds).items()}


def print_table(
    figure: Callable[[str, int], Rows], kernels: Iterable[str], seeds: list[int]
) -> None:
    planned = {kernel: [figure(kernel, seed) for seed in seeds] for kernel in kernels}
    labels = list(next(iter(planned.values()))[0])
    header(f"{figure.__name__}, {len(seeds)} seed(s): GFLOP/s (tuning time)", *labels)
    winners = {kernel: _winners(by_seed) for kernel, by_seed in planned.items()}
    passes = [
        {kernel: _gflops(kernel, winners[kernel]) for kernel in planned} for _ in range(PASSES)
    ]
    table = []
    for kernel, by_seed in planned.items():
        speeds = {run: gmean([timed[kernel][run] for timed in passes]) for run in winners[kernel]}
        table.append(_means(by_seed, speeds))
        row(kernel, *(f"{speed:.3g} ({secs:.0f} s)" for speed, secs in table[-1]))
    totals = gmean(table)
    ratios = (f"{speed:.2f}x ({secs:.2f}x)" for speed, secs in totals / totals[0])
    row("geometric mean, over the first column", *ratios)


def _winners(by_seed: list[Rows]) -> dict[TuningRun, tvm.IRModule]:
    runs = [run for rows in by_seed for attempts in rows.values() for run in attempts]
    return {run: best_schedule(run.folder) for run in runs}


def _means(by_seed: list[Rows], speeds: dict[TuningRun, float]) -> np.ndarray:
    """Each tuner's speed and tuning time, over the seeds."""
    counted = [[max(attempts, key=speeds.get) for attempts in rows.values()] for rows in by_seed]
    return gmean([[(speeds[run], run.wall_secs) for run in of_seed] for of_seed in counted])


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
    path = RUNS / ("speed.png" if kernels == list(KERNELS) else f"speed,{','.join(kernels)}.png")
    figure.savefig(path, dpi=90)
    print(f"\nplot: {path}")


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
    for kernel in options.kernels if options.fresh else ():
        forget(RUNS / kernel, "tune*", "variant*", "refine*", "*droplet*", "*paper*")
    print(f"{TARGET.attrs['mcpu']}, {THREADS} threads, TVM {tvm.__version__}")
    # Runs whose times are compared follow each other, so the machine is much the same for them.
    # All end before any re-timing, whose threads would go on spinning beside the next.
    for kernel, seed, name in product(options.kernels, options.seeds, options.figures):
        if name in FIGURES:
            FIGURES[name](kernel, seed)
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
