"""Two tuners on the suite, kernel by kernel. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import tvm
from scipy.stats import bootstrap, gmean

from benchmarks.common.kept import RUNS, TARGET, THREADS, forget
from benchmarks.common.retiming import Stage, best_schedule
from benchmarks.common.tables import header, row
from benchmarks.kernels.suite import DEVELOPMENT, HELD_OUT, KERNELS, SIXTEEN
from benchmarks.kernels.tuning_run import TuningRun, kernel_file
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.measure.turns import in_turns

SECS, BRIEF_SECS = 20.0, 5.0
STOCK_SHARE, TAUGHT_SHARE = 1 / 25, 1 / 50  # of stock's time, that `tune()` gets
_START_SECS = 2.0  # of its process, which counts in `taught`
# Other tenants slow schedules unequally for a minute at a time, so each pass takes all kernels.
PASSES, ROUNDS = 4, 6

Pair = tuple[TuningRun, TuningRun]  # the peer, and our side


def earlier(commit: str, kernel: str, seed: int) -> Pair:
    return TuningRun(kernel, "tune", seed, commit).ensure(SECS), by_tune(kernel, seed)


def noise(kernel: str, seed: int) -> Pair:
    return by_tune(kernel, seed + 1), by_tune(kernel, seed)


def descent(kernel: str, seed: int) -> Pair:
    return TuningRun(kernel, "tune,without=descent", seed).ensure(SECS), by_tune(kernel, seed)


def evolution(kernel: str, seed: int) -> Pair:
    peer, ours = (f"warm,strategy={name}" for name in ("evolutionary", "droplet"))
    return TuningRun(kernel, peer, seed).ensure(), TuningRun(kernel, ours, seed).ensure()


def stock(kernel: str, seed: int) -> Pair:
    peer = TuningRun(kernel, "stock,strategy=evolutionary", seed).ensure()
    return peer, TuningRun(kernel, "tune,budget=share", seed).ensure(STOCK_SHARE * peer.wall_secs)


def taught(kernel: str, seed: int) -> Pair:
    """Once the kernels that are not held out have each had a brief run, with one cache."""
    cache = RUNS / "cache of the development kernels"
    for other in DEVELOPMENT:
        TuningRun(other, "tune,budget=brief", seed, cache=cache).ensure(BRIEF_SECS)
    peer = TuningRun(kernel, "stock,strategy=evolutionary", seed).ensure()
    shutil.copytree(cache, own := RUNS / kernel / "cache", dirs_exist_ok=True)
    ours = TuningRun(kernel, "tune,budget=taught", seed, cache=own)
    return peer, ours.ensure(TAUGHT_SHARE * peer.wall_secs - _START_SECS)


FIGURES: dict[str, Callable[[str, int], Pair]] = {
    figure.__name__: figure for figure in (descent, noise, evolution, stock, taught)
}
SLOW = ("evolution", "stock")


def by_tune(kernel: str, seed: int) -> TuningRun:
    return TuningRun(kernel, "tune", seed).ensure(SECS)


@cache
def _stage(kernel: str) -> Stage:
    return Stage(as_workload(tvm.ir.load_json(kernel_file(kernel).read_text())))


@cache
def sampler(run: TuningRun) -> Callable[[], float]:
    return _stage(run.kernel).sampler(best_schedule(run.folder), finishing=run.is_finished)


def timed(runs: Sequence[Sequence[TuningRun]]) -> np.ndarray:
    """The seconds of each run's winner. Those of one row are timed in turns."""
    samplers = [dict(enumerate(map(sampler, rivals))) for rivals in runs]
    passes = [[list(in_turns(s, ROUNDS).values()) for s in samplers] for _ in range(PASSES)]
    return np.exp(np.median(np.log(passes) - np.log(passes)[..., :1], 0)) * gmean(passes)[:, :1]


def mean_with_interval(ratios: Sequence[float]) -> str:
    """The geometric mean, and its 95% bootstrap interval over the kernels."""
    if len(ratios) < 3:
        return f"{gmean(ratios):.3f}"
    resampled = bootstrap((np.log(ratios),), np.mean, method="percentile", random_state=0)
    low, high = np.exp(resampled.confidence_interval)
    return f"{gmean(ratios):.3f} ({low:.3f} to {high:.3f})"


def print_table(name: str, pairs: dict[str, Pair]) -> None:
    header(name, "the peer, µs (tuning time)", "ours", "speed-up")
    gains, shares = {}, {}
    for (kernel, pair), secs in zip(pairs.items(), timed(list(pairs.values())), strict=True):
        gains[kernel], shares[kernel] = secs[0] / secs[1], pair[1].wall_secs / pair[0].wall_secs
        cells = (
            f"{t * 1e6:.1f} ({run.wall_secs:.0f} s)" for t, run in zip(secs, pair, strict=True)
        )
        row(kernel, *cells, f"{gains[kernel]:.2f}")
    for label, group in ("all", KERNELS), ("development", DEVELOPMENT), ("held out", HELD_OUT):
        if kernels := [kernel for kernel in pairs if kernel in group]:
            share = f"{gmean([shares[kernel] for kernel in kernels]):.2f} of the time"
            row(
                f"{label}: {len(kernels)}",
                "",
                share,
                mean_with_interval([gains[k] for k in kernels]),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=[])
    parser.add_argument("--against", metavar="COMMIT", help="compare with tune() as it was there")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, metavar="NAME")
    parser.add_argument(
        "--development", action="store_const", dest="kernels", const=list(DEVELOPMENT)
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fresh", action="store_true", help="run our side again; keep the peers")
    options = parser.parse_args()
    figures = {name: FIGURES[name] for name in options.figures}
    if options.against:
        figures[options.against] = partial(earlier, options.against)
    if not figures:
        parser.error("give --figures or --against")
    print(f"{TARGET.attrs['mcpu']}, {THREADS} threads, TVM {tvm.__version__}")
    pairs: dict[str, dict[str, Pair]] = {name: {} for name in figures}
    # A kernel's runs follow each other, so the machine is much the same for them. All end before
    # any timing here, whose threads would go on spinning beside the next.
    for kernel in options.kernels or (HELD_OUT if "taught" in figures else KERNELS):
        if options.fresh:
            forget(RUNS / kernel, "tune*", "*droplet*")
        for name, figure in figures.items():
            if options.kernels or name not in SLOW or kernel in SIXTEEN:
                pairs[name][kernel] = figure(kernel, options.seed)
    for name in figures:
        print_table(name, pairs[name])


if __name__ == "__main__":
    main()
