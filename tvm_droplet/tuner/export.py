"""Export kernels under their best schedules, checked against the unscheduled ones."""

from __future__ import annotations

import os
from typing import Any

from tvm.s_tir import meta_schedule as ms
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..compiler.export import export_kernels
from ..errors import TuningError
from ..runtime.library import Library
from ..schedules.default import default_schedule
from ..targets.machine import Destination
from ..verify.inputs import Supplied, check_supplied
from ..verify.parameters import parameters_of
from ..verify.reference import Reference
from .workload import Job, Task


def export_tuned_kernels(
    job: Job,
    database: ms.Database,
    destination: Destination,
    path: str | os.PathLike[str],
    inputs: Any,
) -> None:
    parameters = {task.name: parameters_of(task.func) for task in job.tasks}
    check_supplied([p for of_task in parameters.values() for p in of_task], inputs)
    outputs = {
        name: [i for i, parameter in enumerate(of_task) if parameter.is_output]
        for name, of_task in parameters.items()
    }

    def verify(library: Library) -> None:
        for task in job.tasks:
            if fault := _fault(task, library[task.name], {**job.inputs, **inputs}):
                raise TuningError(f"{path} was not written, for {task.name} is wrong: {fault}")

    functions = {task.name: _scheduled(task, database, destination.target) for task in job.tasks}
    export_kernels(functions, outputs, destination, path, verify=verify)


def _scheduled(task: Task, database: ms.Database, target: Target) -> PrimFunc:
    if task.skipped:
        return task.func
    record = database.query_tuning_record(task.mod, target, task.name)
    if record is None:
        return default_schedule(task.func, target)
    return record.as_measure_candidate().sch.mod["main"]


def _fault(task: Task, function: Any, supplied: Supplied) -> str | None:
    # A loaded kernel starts from outputs of zeros.
    reference = Reference.compute(task.mod, "llvm", supplied, zeroed_outputs=True)
    given = [array for i, array in enumerate(reference.arguments) if i not in reference.outputs]
    returned = function(*given)
    arrays = returned if isinstance(returned, tuple) else (returned,)
    return reference.judge(dict(zip(reference.outputs, arrays, strict=True)))
