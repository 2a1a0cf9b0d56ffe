"""DynaTune against other ways to spend a model's time. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import inspect
import math
import statistics
from itertools import product

import numpy as np
import tvm
from scipy import stats

import tvm_droplet
from benchmarks.common.kept import RUNS, forget
from benchmarks.common.progress import first_time_within, total_at
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import mean_with_interval
from benchmarks.tuning import policies
from benchmarks.tuning.curves import progress_of, recorded
from benchmarks.tuning.model_runs import ModelRun
from tvm_droplet.scheduler.selection import RULES
from tvm_droplet.zoo.kernels import make_kernel

MODELS = ("resnet18", "squeezenet", "mobilenetv2")  # the defaults are chosen on the first
SEEDS = range(5)
LIVE_SEEDS, LIVE_SECS = (1, 2), 90
DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(tvm_droplet.DynaTune._cls).parameters.items()
}


def live() -> None:
    """Both must reach the goal, so it is within 3% of the end of the one that ends slower."""
    sides = "gradient", "dynatune"
    header("live", *(f"{side}: s to the goal (ms at the end)" for side in sides), "less time")
    ratios = []
    for model in MODELS[1:]:
        runs = [
            ModelRun(model, side, secs=LIVE_SECS, seed=seed).ensure()
            for seed in LIVE_SEEDS
            for side in (sides if seed % 2 else reversed(sides))
        ]
        progress = dict(zip(((x.seed, x.scheduler) for x in runs), progress_of(runs), strict=True))
        for seed in LIVE_SEEDS:
            ends = [total_at(math.inf, progress[seed, side]) for side in sides]
            goal = policies.MARGIN * max(ends)
            secs = [first_time_within(goal, progress[seed, side]) for side in sides]
            ratios.append(secs[0] / secs[1])
            cells = (f"{at:.0f} ({1000 * end:.2f})" for at, end in zip(secs, ends, strict=True))
            row(f"{model}, seed {seed}", *cells, f"{ratios[-1]:.2f}x")
    row("geometric mean", "", "", mean_with_interval(ratios))


def replay() -> None:
    slot, patience = DEFAULTS["slot_secs"], DEFAULTS["patience"]
    rows = {
        "sequential": policies.sequential,
        "random": policies.at_random(),
        "random, early stopping": policies.at_random(patience),
        "round-robin": policies.round_robin(),
        "round-robin, early stopping": policies.round_robin(patience),
        "in proportion to FLOPs": policies.by_flops,
        "gradient": policies.gradient,
        **{f"DynaTune, {rule}": policies.dynatune(rule, slot, patience) for rule in RULES},
    }
    curves = [recorded(model) for model in MODELS]
    header(
        "seconds to come within 3%",
        *(f"{m} ({len(c)} tasks)" for m, c in zip(MODELS, curves, strict=True)),
    )
    medians = {"oracle": np.array([policies.oracle_secs(of_model) for of_model in curves])}
    for label, policy in rows.items():
        samples = [[policies.secs_to_converge(c, policy, seed) for seed in SEEDS] for c in curves]
        medians[label] = np.median(samples, axis=1)
        row(label, *map(_median_and_interval, samples))
    row("oracle", *(f"{secs:.0f}" for secs in medians["oracle"]))
    ours = medians[f"DynaTune, {DEFAULTS['selection']}"]
    for peer in ("sequential", "round-robin"):
        row(f"{peer} over the default", *(f"{ratio:.2f}x" for ratio in medians[peer] / ours))
    closed = (medians["gradient"] - ours) / (medians["gradient"] - medians["oracle"])
    row("closed, from gradient to the oracle", *(f"{share:.0%}" for share in closed))


def overhead() -> None:
    header("tasks", "run", "in the scheduler")
    for count, secs in ((20, 45), (200, 240)):
        sizes = list(product(range(32, 192, 16), (64, 96, 128, 160), range(32, 192, 32)))
        kernels = (make_kernel(f"matmul:m={m},k={k},n={n}") for m, k, n in sizes[:: 200 // count])
        module = tvm.IRModule({f"matmul{i}": kernel for i, kernel in enumerate(kernels)})
        facts = ModelRun(f"matmuls{count}", secs=secs).ensure(module).facts
        share = facts["scheduler_secs"] / facts["wall_secs"]
        row(facts["tasks"], f"{facts['wall_secs']:.0f} s", f"{share:.1%}")


def _median_and_interval(samples: list[float]) -> str:
    rng = np.random.default_rng(0)
    low, high = stats.bootstrap(
        [samples], np.median, method="percentile", random_state=rng
    ).confidence_interval
    return f"{statistics.median(samples):.0f} ({low:.0f} to {high:.0f})"


def main() -> None:
    figures = {figure.__name__: figure for figure in (live, replay, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument("--fresh", action="store_true", help="forget the runs that are done")
    options = parser.parse_args()
    if options.fresh:
        forget(RUNS, "*/scheduler=*")
    for name in options.figures:
        figures[name]()


if __name__ == "__main__":
    main()
