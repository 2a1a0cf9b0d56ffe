"""Take a model up where its work directory has left it."""

import logging

from tvm.target import Target

from ..compiler.lowering import Unsound, check
from ..compiler.variants import with_choices
from ..targets.target import runnable_here
from ..workdir.database import best_secs
from ..workdir.directory import WorkDirectory
from .workload import Workload

logger = logging.getLogger(__name__)


def as_stored(workload: Workload, directory: WorkDirectory, target: Target) -> Workload:
    """With the stored choices, and with every kernel that has records as a task."""
    if (model := workload.model) is None:
        return workload
    if (record := directory.models.get(workload.name)) and record.chosen:
        chosen = with_choices(model, record.chosen)
        try:  # the weights or the inputs may be others by now
            if not chosen.mod.same_as(model.mod):
                check(chosen, directory.database, runnable_here(target))
            workload = workload.with_model(chosen, target)
        except Unsound as fault:
            logger.warning("the model's stored choices are dropped, for %s", fault)
            record.chosen = {}
    return with_recorded_tasks(workload, directory)


def with_recorded_tasks(workload: Workload, directory: WorkDirectory) -> Workload:
    return workload.promoting(lambda task: best_secs(directory.database, task.mod) is not None)
