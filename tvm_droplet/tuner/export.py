"""From a workload and its records to a verified library."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

from ..compiler.build import apply_schedules
from ..compiler.export import check_exportable, write_library
from ..frontend.model import Model
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, TensorSpec, specs_of
from ..targets.machine import TargetMachine
from ..verify.inputs import Given, check_given
from ..verify.parameters import parameters_of
from ..verify.reference import Reference, UnscheduledKernel
from .workload import Task, Workload


def export(
    workload: Workload,
    database: ms.Database | None,
    machine: TargetMachine,
    path: Path,
    given: Arrays,
) -> None:
    """It is checked on the `given` arrays, and for the other inputs on those of the run."""
    check_exportable(path)
    if model := workload.model:
        outputs = specs_of(model.reference.output_names, model.reference.outputs)
        signatures = [Signature(model.name, "main", model.inputs, outputs)]
        mod, _ = apply_schedules(model.mod, database, machine.target)
        references = iter([_model_reference(model, given)])
    else:
        check_given([p for task in workload.tasks for p in parameters_of(task.func)], given)
        signatures = list(map(_signature, workload.tasks))
        funcs = {s.symbol: task.func for s, task in zip(signatures, workload.tasks, strict=True)}
        mod, _ = apply_schedules(tvm.IRModule(funcs), database, machine.target)
        # Only now, for the symbol is part of the key by which a kernel's records are found.
        mod = tvm.IRModule({name: mod[name].with_attr("global_symbol", name) for name in funcs})
        references = (_kernel_reference(t, {**workload.inputs, **given}) for t in workload.tasks)
    write_library(mod, signatures, references, machine, path)


def _model_reference(model: Model, given: Arrays) -> Reference:
    if not given:
        return model.reference
    check_given(model.inputs, given)
    inputs = {**model.reference.inputs, **{name: np.asarray(given[name]) for name in given}}
    return replace(model.reference, inputs=inputs, outputs=model.run(inputs))


def _kernel_reference(task: Task, given: Given) -> Reference:
    """A loaded kernel starts from outputs of zeros."""
    kernel = UnscheduledKernel(task.mod)
    zeros = {p.name: np.zeros(p.shape, p.dtype) for p in kernel.parameters if p.is_output}
    return kernel.reference({**given, **zeros})


def _signature(task: Task) -> Signature:
    parameters = parameters_of(task.func)
    specs = [TensorSpec(p.name, p.shape, p.dtype) for p in parameters]
    written = [position for position, parameter in enumerate(parameters) if parameter.is_output]
    inputs = tuple(spec for position, spec in enumerate(specs) if position not in written)
    symbol = re.sub(r"\W", "_", task.name, flags=re.ASCII)
    return Signature(task.name, symbol, inputs, tuple(specs[i] for i in written), written)
