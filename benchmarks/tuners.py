"""Run one tuner on one kernel. ``kernels.py`` starts this in a process of its own.

Usage: python benchmarks/tuners.py TUNER KERNEL DIRECTORY SEED START [SECONDS]
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.post_optimization import PostOpt

import tvm_droplet
from tvm_droplet.search import exploration, policy
from tvm_droplet.tuner import contexts
from tvm_droplet.tuner import run as running
from tvm_droplet.zoo.kernels import make_kernel

TRIALS = 256
CHECKPOINTS = "checkpoints.json"  # (seconds since the process started, records) for each batch


@derived_object
class Checkpoints(ms.measure_callback.PyMeasureCallback):
    def __init__(self, folder: Path, start: float) -> None:
        self._path, self._start = folder / CHECKPOINTS, start
        self._marks: list[tuple[float, int]] = []

    def apply(self, scheduler: Any, *_: Any) -> None:
        self._marks.append((time.time() - self._start, len(scheduler.database_)))
        self._path.write_text(json.dumps(self._marks))


def run(tuner: str, kernel: str, folder: Path, seed: int, start: float, secs: float | None) -> None:
    """`tuner` is a kind and its settings, such as ``warm,strategy=evolutionary,batch=16``."""
    kind, *pairs = tuner.split(",")
    settings = dict(pair.split("=") for pair in pairs)
    trials, target = int(settings.get("trials", TRIALS)), tvm_droplet.host_target()
    left = secs and secs - (time.time() - start)
    if kind in ("stock", "warm"):
        strategy: Any = settings["strategy"]
        if strategy == "paper":
            strategy = tvm_droplet.DropletSearch(
                explore_trials=300, descent_trials=100, explorer="evolutionary"
            )
        parts = _our_parts(trials, settings) if kind == "warm" else _stock_parts()
        ms.tune_tir(
            *(make_kernel(kernel), target, str(folder), trials),
            strategy=strategy,
            seed=seed,
            measure_callbacks=[*ms.MeasureCallback.create("default"), Checkpoints(folder, start)],
            **parts,
        )
    elif kind == "post_optimization":  # what tune_tir(post_optimization=True) does after tuning
        import tvm.s_tir.tensor_intrin  # noqa: F401

        PostOpt(str(folder), target).run()
    elif kind == "refine":
        tvm_droplet.refine(folder, time_limit=left, seed=seed)
    elif kind == "tune":
        budget = {"time_limit": left} if secs else {"trials": trials}
        tvm_droplet.tune(kernel, work_dir=folder, seed=seed, **budget)
    elif kind == "variant":
        _run_variant(kernel, folder, seed, trials, settings)
    else:
        raise SystemExit(f"unknown tuner {tuner}")


def _stock_parts() -> dict[str, Any]:
    # A worker's imports alone can outlast the stock 30 s, and the trials lost would be the peer's.
    return {"builder": ms.builder.LocalBuilder(timeout_sec=120)}


def _our_parts(trials: int, settings: dict[str, str]) -> dict[str, Any]:
    return {
        "builder": "warm",
        "runner": "adaptive",
        "task_scheduler": tvm_droplet.DynaTune(patience=trials),
        "num_trials_per_iter": int(settings.get("batch", 64)),
    }


def _stock_spaces(*_: Any) -> ms.SpaceGenerator:
    parts = ms.ScheduleRule.create("llvm"), ms.Postproc.create("llvm"), ms.Mutator.create("llvm")
    return ms.space_generator.PostOrderApply(None, *parts)


def _shuffled(space: Any, _history: Any, rng: Any, _thorough: bool, *where: Any) -> list[Any]:
    points = list(space.neighbours(*where))
    return [points[index] for index in rng.permutation(len(points))]


# What to put in the place of each mechanism.
_WITHOUT = {
    "own_spaces": (contexts, "space_generator", _stock_spaces),
    "fitted_starts": (exploration, "_CHANCE_SHARE", 1.0),
    "ranking": (policy, "_neighbours", _shuffled),
}


def _run_variant(
    kernel: str, folder: Path, seed: int, trials: int, settings: dict[str, str]
) -> None:
    """`tune()` with another K or N, or without one mechanism."""

    def strategy(explore_trials: int) -> Any:
        return tvm_droplet.DropletSearch(
            explore_trials=int(settings.get("k", explore_trials)),
            descent_trials=int(settings["n"]) if "n" in settings else None,
        )

    running.DropletSearch = strategy
    if "without" in settings:
        setattr(*_WITHOUT[settings["without"]])
    tvm_droplet.tune(kernel, work_dir=folder, seed=seed, trials=trials)


if __name__ == "__main__":
    name, spec, directory, seed_text, start_text, *limit = sys.argv[1:]
    seconds = float(limit[0]) if limit else None
    run(name, spec, Path(directory), int(seed_text), float(start_text), seconds)
