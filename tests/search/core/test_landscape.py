"""The search on real timings, of every point of one small design space."""

import json
from pathlib import Path

from scipy.stats import gmean
from support import drive, make_context
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

import tvm_droplet
from benchmarks.landscape.small import KERNEL, schedule_tiles
from tvm_droplet.search.core import strategy as core
from tvm_droplet.search.named_sketch import tiles_of

DATA = json.loads(Path(__file__).with_name("landscape.json").read_text())
TARGET = Target(
    {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": DATA["cpu"], "num-cores": 1}
)
TIMES = DATA["times"]
TRIALS = 96  # of its 768 points


def secs(candidate):
    time = TIMES["x".join(str(tile[-1]) for tile in tiles_of(candidate.sch.trace))]
    return time and [time]


def over_the_optimum(strategy):
    ratios = []
    for seed in range(1, 9):
        space = ms.space_generator.ScheduleFn(schedule_tiles, [], [], {})
        context = make_context(KERNEL, TARGET, strategy(), seed=seed, space=space)
        batches = drive(context, TRIALS, 12, secs, cost_model=ms.cost_model.RandomModel(seed=seed))
        best = min(time[0] for batch in batches for time in map(secs, batch) if time)
        ratios.append(best / min(filter(None, TIMES.values())))
    return gmean(ratios)


def test_the_descent_comes_near_the_optimum_and_chance_does_not():
    assert over_the_optimum(core.DropletSearch) < 1.02
    assert over_the_optimum(tvm_droplet.DropletSearch) < 1.05
    assert over_the_optimum(ms.search_strategy.ReplayTrace) > 1.05
