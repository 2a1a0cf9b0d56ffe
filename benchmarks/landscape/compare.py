"""The core and the package's strategy against evolution, on stored timings.

All search MetaSchedule's own design spaces with 256 trials; the package's also steps to plans.
Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
from contextlib import closing

from scipy.stats import gmean

from benchmarks.common.kept import forget
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import mean_with_interval
from benchmarks.kernels.core import PAPER
from benchmarks.landscape.search_run import SearchRun
from benchmarks.landscape.store import FOLDER, TARGET, Landscape
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.zoo.kernels import make_kernel

KERNELS = (*PAPER, "dense", "batch_matmul", "conv2d_nhwc", "softmax", "layer_norm", "stencil")
STRATEGIES = "core", "droplet"


def speedups(kernel: str, strategies: list[str], seeds: list[int]) -> list[float]:
    """For each strategy by the stored times, and then for each with the winners timed afresh."""
    names = "evolutionary", *strategies
    runs = [[SearchRun(kernel, name, seed).ensure() for seed in seeds] for name in names]
    stored = [gmean([run.best_after() for run in own]) for own in runs]
    with closing(Landscape(kernel, as_workload(make_kernel(kernel)))) as landscape:
        afresh = [gmean([landscape.time_afresh(run.winner()) for run in own]) for own in runs]
    return [theirs / time for theirs, *ours in (stored, afresh) for time in ours]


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
    gains = [speedups(kernel, names, seeds) for kernel in kernels]
    print(f"{TARGET.attrs['mcpu']}, seeds {seeds}")
    header("speed-up over evolution", *names, *(f"{name}, timed afresh" for name in names))
    for kernel, own in zip(kernels, gains, strict=True):
        row(kernel, *(f"{gain:.2f}" for gain in own))
    row("geometric mean", *map(mean_with_interval, zip(*gains, strict=True)))
    shares = (gmean([share_of_time(kernel, name, seeds) for kernel in kernels]) for name in names)
    row("share of its time", *(f"{share:.2f}" for share in shares))


if __name__ == "__main__":
    main()
