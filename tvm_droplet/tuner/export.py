"""From a workload and its records to a verified library."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..compiler.build import apply_schedules
from ..compiler.choices import Choices
from ..compiler.export import check_exportable, write_library
from ..compiler.lowering import Unsound, check, signature_of
from ..compiler.variants import Scheduled, schedule
from ..errors import TuningError
from ..frontend.model import Model
from ..runtime.metadata import Signature
from ..runtime.tensors import Arrays, TensorSpec
from ..targets.machine import TargetMachine
from ..targets.target import runs_here
from ..verify.inputs import Given, check_given, draw_inputs
from ..verify.parameters import parameters_of
from ..verify.reference import Reference, References
from ..verify.unscheduled import UnscheduledKernel
from .workload import Workload


def export(
    workload: Workload,
    database: ms.Database | None,
    machine: TargetMachine,
    path: Path,
    given: Arrays,
) -> None:
    """It is checked on the `given` arrays, and for the other inputs on those of the run."""
    check_exportable(path)
    signatures, references = interface_of(workload, given)
    mod = scheduled(workload, database, machine.target, path)
    write_library(mod, signatures, references(), machine, path)


def scheduled(
    workload: Workload, database: ms.Database | None, target: Target, path: Path
) -> Scheduled:
    """The module for the library at `path`, with its functions under their symbols."""
    if model := workload.model:
        if model.switchable and runs_here(target):
            try:
                check(model.switchable, database, target)
            except Unsound as fault:
                raise TuningError(f"{path} was not written, for {fault}") from None
        return schedule(model, database, target)
    symbols = _symbols([task.name for task in workload.tasks])
    funcs = {symbol: task.func for symbol, task in zip(symbols, workload.tasks, strict=True)}
    mod, _ = apply_schedules(tvm.IRModule(funcs), database, target)
    # Only now, for the symbol is part of the key by which a kernel's records are found.
    mod = tvm.IRModule({name: mod[name].with_attr("global_symbol", name) for name in funcs})
    return Scheduled(mod, None, Choices())


def interface_of(workload: Workload, given: Arrays) -> tuple[list[Signature], References]:
    if model := workload.model:
        check_given(model.inputs, given)
        return [signature_of(model)], lambda: [_model_references(model, given)]
    tasks, given = workload.tasks, {**workload.inputs, **given}
    check_given([p for task in tasks for p in parameters_of(task.func)], given)
    kernels = {task.name: UnscheduledKernel(task.mod) for task in tasks}
    signatures = [
        _signature(name, symbol, kernels[name], given)
        for name, symbol in zip(kernels, _symbols(kernels), strict=True)
    ]
    return signatures, lambda: ([_kernel_reference(kernels[s.name], s, given)] for s in signatures)


def _model_references(model: Model, given: Arrays) -> Iterator[Reference]:
    if given:
        inputs = draw_inputs(model.inputs, {**model.reference.inputs, **given})
        yield replace(model.reference, inputs=inputs, outputs=model.run(inputs))
    yield from model.references()


def _kernel_reference(kernel: UnscheduledKernel, signature: Signature, given: Given) -> Reference:
    """A loaded kernel starts from zeros in the outputs that are not inputs too."""
    fresh = [spec for spec in signature.outputs if spec.name not in signature.updated]
    return kernel.reference({**given, **{s.name: np.zeros(s.shape, s.dtype) for s in fresh}})


def _signature(name: str, symbol: str, kernel: UnscheduledKernel, given: Given) -> Signature:
    specs = [TensorSpec(p.name, p.shape, p.dtype) for p in kernel.parameters]
    written = [position for position, p in enumerate(kernel.parameters) if p.is_output]
    updated = kernel.updated_in_place(given)
    inputs = tuple(s for i, s in enumerate(specs) if i not in written or s.name in updated)
    return Signature(name, symbol, inputs, tuple(specs[i] for i in written), written)


def _symbols(names: Iterable[str]) -> list[str]:
    """Distinct C identifiers. A name that is one already keeps it."""
    plain = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in names}
    symbols = {name: name for name, symbol in plain.items() if symbol == name}
    for name, stem in plain.items():
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        if name not in symbols:
            symbols[name] = next(option for option in options if option not in symbols.values())
    return [symbols[name] for name in plain]
