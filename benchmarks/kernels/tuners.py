"""Run one tuner on one kernel. ``tuning_run.py`` starts this in a process of its own.

It also runs on the package of an earlier commit. So it is started by its path, which keeps this
checkout off ``sys.path``, and at its top it imports only what is public.

Arguments: TUNER KERNEL.json DIRECTORY SEED [SECONDS]
"""

from __future__ import annotations

import sys
from functools import partialmethod
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms

import tvm_droplet

TRIALS = 256
# Evolution has its own setting, which is its quickest. The descent moves once in a batch.
# The core makes batches of its own.
_BATCHES = {"evolutionary": 64, "droplet": 16, "core": 64}
_POST_TRIALS = 100  # what `post_optimization=True` spends, which is taken out of `TRIALS`
# A worker's imports alone can outlast TVM's limits, and the trials lost would be the peer's.
_BUILD_SECS = 120


def run(tuner: str, kernel: tvm.tirx.PrimFunc, folder: Path, seed: int, secs: float | None) -> None:
    """`tuner` is a kind and its settings, such as ``warm,strategy=evolutionary``."""
    kind, *pairs = tuner.split(",")
    settings = dict(pair.split("=") for pair in pairs)
    if kind == "tune":
        if settings.get("without") == "descent":
            explore_only()
        tvm_droplet.tune(kernel, work_dir=folder, seed=seed, time_limit=secs)
        return
    name, trials = settings["strategy"], int(settings.get("trials", TRIALS))
    afterwards = trials * _POST_TRIALS // TRIALS if name == "post_optimization" else 0
    name = "evolutionary" if name == "post_optimization" else name
    parts = _our_parts(name) if kind == "warm" else _stock_parts()
    target = tvm_droplet.host_target()
    strategy = _core() if name == "core" else name
    ms.tune_tir(
        kernel, target, str(folder), trials - afterwards, strategy=strategy, seed=seed, **parts
    )
    if afterwards:
        _post_optimise(folder, target, afterwards)


def explore_only() -> None:
    """Change the package in this process, so that all trials go to exploration."""
    from tvm_droplet.tuner.budget import Budget

    Budget.explore_trials = lambda *_: 1 << 20


def _core() -> ms.SearchStrategy:
    from tvm_droplet.search.core.strategy import DropletSearch

    return DropletSearch()


def _post_optimise(folder: Path, target: tvm.target.Target, trials: int) -> None:
    """What `post_optimization=True` does, always with a builder and a runner of its own."""
    space = ms.post_optimization.space.Space
    space.run = partialmethod(space.run, timeout=_BUILD_SECS)
    ms.post_optimization.PostOpt(str(folder), target, trials).run()


def _stock_parts() -> dict[str, object]:
    return {"builder": ms.builder.LocalBuilder(timeout_sec=_BUILD_SECS)}


def _our_parts(strategy: str) -> dict[str, object]:
    return {
        "builder": "warm",
        "runner": "adaptive",
        "task_scheduler": tvm_droplet.DynaTune(patience=TRIALS),
        "num_trials_per_iter": _BATCHES[strategy],
    }


if __name__ == "__main__":
    name, source, directory, seed_text, *limit = sys.argv[1:]
    func = tvm.ir.load_json(Path(source).read_text())
    run(name, func, Path(directory), int(seed_text), float(limit[0]) if limit else None)
