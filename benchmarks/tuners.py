"""Run one tuner on one kernel. ``kernels.py`` starts this in a process of its own.

It also runs on earlier releases, so it imports only what is public.

Usage: python benchmarks/tuners.py TUNER KERNEL.json DIRECTORY SEED [SECONDS]
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

import tvm_droplet

TRIALS = 256
# Evolution has its own setting, which is its quickest. The descent moves once in a batch.
_BATCHES = {"evolutionary": 64, "droplet": 16}


def run(tuner: str, kernel: Any, folder: Path, seed: int, secs: float | None) -> None:
    """`tuner` is a kind and its settings, such as ``warm,strategy=evolutionary``."""
    kind, *pairs = tuner.split(",")
    settings = dict(pair.split("=") for pair in pairs)
    if kind == "tune":
        if "without" in settings:
            from ablations import MECHANISMS

            MECHANISMS[settings["without"]]()
        tvm_droplet.tune(kernel, work_dir=folder, seed=seed, time_limit=secs)
        return
    strategy = settings["strategy"]
    parts = _our_parts(strategy) if kind == "warm" else _stock_parts()
    target = tvm_droplet.host_target()
    ms.tune_tir(kernel, target, str(folder), TRIALS, strategy=strategy, seed=seed, **parts)


def _stock_parts() -> dict[str, Any]:
    # A worker's imports alone can outlast the stock 30 s, and the trials lost would be the peer's.
    return {"builder": ms.builder.LocalBuilder(timeout_sec=120)}


def _our_parts(strategy: str) -> dict[str, Any]:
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
