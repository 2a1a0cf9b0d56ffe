"""The search's core, as the patch for TVM has it, against TVM's own two searches.

All have the same number of trials: `post_optimization` takes 100 of 256, after evolution has had
the rest. The winners are rebuilt by stock TVM, checked, and timed in turns. Runs that are done are
kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse

import tvm
from scipy.stats import gmean

from benchmarks.common.kept import RUNS, TARGET, THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import Pair, mean_with_interval, sampler, timed
from benchmarks.kernels.tuners import TRIALS
from benchmarks.kernels.tuning_run import TuningRun
from tvm_droplet.search.core.sketch import REFUSALS

# Of arXiv:2406.20037, at the built-in sizes: its convolutions and pooling have a batch of 128.
PAPER = ("matmul", "conv2d", "depthwise", "avg_pool", "reduce", "relu")
PEERS = ("evolutionary", "post_optimization")


def tuner(parts: str, strategy: str, trials: int) -> str:
    name = f"{parts},strategy={strategy}"
    return name if trials == TRIALS else f"{name},trials={trials}"


def has_winner(run: TuningRun) -> bool:
    """`post_optimization` may store a trace that is not the one it timed."""
    try:
        sampler(run)
    except (*REFUSALS, AssertionError) as error:
        print(f"\nleft out, as its winner is invalid: {run.folder.relative_to(RUNS)}: {error}")
        return False
    return True


def print_table(peer: str, pairs: list[Pair]) -> None:
    header("kernel", "seed", f"`{peer}`, µs (tuning time)", "the core", "speed-up")
    gains: dict[str, list[float]] = {}
    for pair, secs in zip(pairs, timed(pairs), strict=True):
        cells = [
            f"{t * 1e6:.1f} ({run.wall_secs:.0f} s)" for t, run in zip(secs, pair, strict=True)
        ]
        row(pair[0].kernel, pair[0].seed, *cells, f"{secs[0] / secs[1]:.2f}")
        gains.setdefault(pair[0].kernel, []).append(secs[0] / secs[1])
    share = gmean([ours.wall_secs / theirs.wall_secs for theirs, ours in pairs])
    mean = mean_with_interval([gmean(seeds) for seeds in gains.values()])
    row(f"all {len(gains)}", "", "", f"{share:.2f} of the time", mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kernels", nargs="+", default=PAPER, metavar="NAME", help="as in matmul:m=64,k=64,n=64"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--trials", type=int, default=TRIALS)
    parser.add_argument(
        "--parts",
        choices=("warm", "stock"),
        default="warm",
        help="this package's builder, runner and scheduler on all sides, or TVM's slower ones",
    )
    parser.add_argument("--fresh", action="store_true", help="run the core again; keep the peers")
    options = parser.parse_args()
    if options.trials < 4:
        parser.error("--trials must be at least 4")
    print(f"{TARGET.attrs['mcpu']}, {THREADS} threads, TVM {tvm.__version__}")
    tuners = {name: tuner(options.parts, name, options.trials) for name in ("core", *options.peers)}
    pairs: dict[str, list[Pair]] = {peer: [] for peer in options.peers}
    # All runs end before any timing here, whose threads would go on spinning beside the next.
    for kernel in options.kernels:
        for seed in options.seeds:
            ours = TuningRun(kernel, tuners["core"], seed)
            if options.fresh:
                forget(ours.folder.parent, ours.folder.name)
            for peer in options.peers:
                pairs[peer].append((TuningRun(kernel, tuners[peer], seed).ensure(), ours.ensure()))
    for peer in options.peers:
        if valid := [pair for pair in pairs[peer] if all(map(has_winner, pair))]:
            print_table(peer, valid)


if __name__ == "__main__":
    main()
