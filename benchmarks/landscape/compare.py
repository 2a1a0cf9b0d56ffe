"""The core and the package's strategy against evolution, on stored timings.

All search MetaSchedule's own design spaces with 256 trials; the package's also steps to plans.
Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse

from scipy.stats import gmean

from benchmarks.common.kept import forget
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import mean_with_interval
from benchmarks.kernels.core import PAPER
from benchmarks.landscape.search_run import SearchRun
from benchmarks.landscape.store import FOLDER, TARGET

KERNELS = (*PAPER, "dense", "batch_matmul", "conv2d_nhwc", "softmax", "layer_norm", "stencil")
STRATEGIES = "core", "droplet"


def speedup(kernel: str, strategy: str, seeds: list[int]) -> float:
    theirs, ours = (
        gmean([SearchRun(kernel, name, seed).ensure().best_after() for seed in seeds])
        for name in ("evolutionary", strategy)
    )
    return theirs / ours


def share_of_time(kernel: str, strategy: str, seeds: list[int]) -> float:
    """Of the CPU time for searching and building."""
    theirs, ours = (
        sum(sum(SearchRun(kernel, name, seed).facts.values()) for seed in seeds)
        for name in ("evolutionary", strategy)
    )
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=KERNELS, metavar="NAME")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--fresh", action="store_true", help="search again; keep evolution's runs")
    options = parser.parse_args()
    kernels, names, seeds = options.kernels, options.strategies, options.seeds
    if options.fresh:
        forget(FOLDER, *(f"{kernel}/{name},*" for kernel in kernels for name in names))
    gains = {name: [speedup(kernel, name, seeds) for kernel in kernels] for name in names}
    print(f"{TARGET.attrs['mcpu']}, seeds {seeds}")
    header("speed-up over evolution", *names)
    for at, kernel in enumerate(kernels):
        row(kernel, *(f"{gains[name][at]:.2f}" for name in names))
    row("geometric mean", *(mean_with_interval(gains[name]) for name in names))
    shares = (gmean([share_of_time(kernel, name, seeds) for kernel in kernels]) for name in names)
    row("share of its time", *(f"{share:.2f}" for share in shares))


if __name__ == "__main__":
    main()
