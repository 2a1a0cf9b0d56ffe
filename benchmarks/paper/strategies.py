"""Tune a model's tasks through MetaSchedule's own entry point."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.tuner.workload import Task

_UNLIMITED = 1 << 30
_STOCK_BATCH = 64


def strategy_named(name: str) -> ms.SearchStrategy | str:
    # The default K is a whole batch, and would leave a budget of one batch no descent.
    return tvm_droplet.DropletSearch(explore_fraction=0.5) if name == "droplet" else name


def with_strategy(
    tasks: Sequence[Task],
    folder: str,
    strategy: ms.SearchStrategy | str,
    per_task: int,
    seed: int = 1,
    **parts: object,
) -> None:
    """With our scheduler, builder and runner, unless `parts` has others for `ms.tune_tasks`."""
    target = tvm_droplet.host_target()
    extracted = [
        ms.ExtractedTask(task.name, task.mod, target, [task.mod], int(task.calls)) for task in tasks
    ]
    contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
        extracted, folder, strategy=strategy, seed=seed
    )
    scheduler = tvm_droplet.DynaTune(patience=per_task)
    ms.tune_tasks(
        tasks=contexts,
        task_weights=weights,
        work_dir=folder,
        max_trials_global=_UNLIMITED,
        max_trials_per_task=per_task,
        num_trials_per_iter=min(per_task, _STOCK_BATCH),
        **{"builder": "warm", "runner": "adaptive", "task_scheduler": scheduler, **parts},
    )
