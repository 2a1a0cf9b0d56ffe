"""Plot the core's speed for K trials of exploration and N of descent, on stored timings.

A run's first trials do not depend on its budget, so one run for each K gives every N.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from scipy.stats import gmean

from benchmarks.common.tables import header, row
from benchmarks.landscape.search_run import SearchRun
from benchmarks.landscape.store import TARGET

EXPLORED, DESCENDED = (1, 8, 32, 100, 300), (25, 50, 100, 200)


def speeds(kernel: str, seed: int, k: int) -> list[float]:
    """For each N, over that of evolution with its 256 trials."""
    theirs = SearchRun(kernel, "evolutionary", seed).ensure().best_after()
    ours = SearchRun(kernel, "core", seed, k + DESCENDED[-1], explore_trials=k).ensure()
    return [theirs / ours.best_after(k + n) for n in DESCENDED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=["matmul", "depthwise"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--output", type=Path, default=Path("docs/k-and-n.png"))
    options = parser.parse_args()
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    header("K", *(f"N = {n}" for n in DESCENDED))
    for k in EXPLORED:
        runs = [speeds(kernel, seed, k) for kernel in options.kernels for seed in options.seeds]
        row(k, *(f"{speed:.2f}" for speed in gmean(runs)))
        axes.plot([k + n for n in DESCENDED], gmean(runs), "o-", label=f"K = {k}")
    axes.axhline(1, color="grey", linestyle="--", label="evolution, 256 trials")
    axes.set(xlabel="K + N trials, for N of 25, 50, 100 and 200", ylabel="speed of the best kernel")
    axes.set_title(f"{', '.join(options.kernels)} on {TARGET.attrs['mcpu']}")
    axes.legend()
    figure.savefig(options.output)


if __name__ == "__main__":
    main()
