"""Tune a model's tasks through MetaSchedule's own entry point. ``models.py`` starts this.

Usage: python benchmarks/model_tuners.py FILE DIRECTORY (--stock SECONDS | --export)
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import psutil
from plain_layers import without_templates
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.tuner.workload import Task

_UNLIMITED = 1 << 30
_STOCK_BATCH = 64


@derived_object
class _Deadline(ms.measure_callback.PyMeasureCallback):
    """MetaSchedule has no time limit. Every batch that it has begun by this one still counts."""

    def __init__(self, secs: float) -> None:
        self.has_struck = False
        self._end = psutil.Process().create_time() + secs

    def apply(self, scheduler: Any, *_: Any) -> None:
        # The stock scheduler stores nothing until every task has had its first batch.
        unstored = sum(task.runner_futures is not None for task in scheduler.tasks_)
        if time.time() > self._end and unstored <= 1:
            self.has_struck = True
            raise TimeoutError


def _tune(
    tasks: Sequence[Task], folder: str, strategy: Any, per_task: int, seed: int = 1, **parts: Any
) -> None:
    target = tvm_droplet.host_target()
    extracted = [
        ms.ExtractedTask(task.name, task.mod, target, [task.mod], int(task.calls)) for task in tasks
    ]
    contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
        extracted, folder, strategy=strategy, seed=seed
    )
    ms.tune_tasks(
        tasks=contexts,
        task_weights=weights,
        work_dir=folder,
        max_trials_global=_UNLIMITED,
        max_trials_per_task=per_task,
        **parts,
    )


def all_stock(file: str, folder: str, secs: float) -> None:
    # A worker's imports alone can outlast the stock 30 s, and the trials lost would be the peer's.
    builder = ms.builder.LocalBuilder(timeout_sec=120)
    deadline = _Deadline(secs)
    parts = {"measure_callbacks": [*ms.MeasureCallback.create("default"), deadline]}
    tasks = without_templates(file).tasks
    try:
        _tune(tasks, folder, "evolutionary", _UNLIMITED, builder=builder, **parts)
    except Exception:  # TVM changes the type of a callback's error
        if not deadline.has_struck:
            raise


def strategy_named(name: str) -> Any:
    # The default K is a whole batch, and would leave a budget of one batch no descent.
    return tvm_droplet.DropletSearch(explore_fraction=0.5) if name == "droplet" else name


def with_strategy(
    tasks: Sequence[Task], folder: str, strategy: Any, per_task: int, **parts: Any
) -> None:
    """With our scheduler, builder and runner. `parts` are a `seed`, or for `ms.tune_tasks`."""
    scheduler = tvm_droplet.DynaTune(patience=per_task)
    parts = {"builder": "warm", "runner": "adaptive", "task_scheduler": scheduler, **parts}
    batch = min(per_task, _STOCK_BATCH)
    _tune(tasks, folder, strategy, per_task, num_trials_per_iter=batch, **parts)


def export(file: str, folder: str) -> None:
    result = tvm_droplet.tune(without_templates(file), work_dir=folder, trials=0)
    result.export(f"{folder}/model.so")
    print(json.dumps({"tasks": list(map(asdict, result.tasks))}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("directory")
    tuner = parser.add_mutually_exclusive_group(required=True)
    tuner.add_argument("--stock", type=float, metavar="SECONDS")
    tuner.add_argument("--export", action="store_true")
    options = parser.parse_args()
    if options.export:
        export(options.file, options.directory)
    else:
        all_stock(options.file, options.directory, options.stock)
