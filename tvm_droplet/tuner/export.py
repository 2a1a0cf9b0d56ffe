"""From a workload and its records to a verified library."""

from functools import partial
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..compiler.build import apply_schedules, scheduled_kernel
from ..compiler.chunks import assembled
from ..compiler.export import check_exportable, write_library
from ..compiler.lowering import Unsound, check
from ..compiler.variants import Scheduled, schedule
from ..errors import TuningError
from ..runtime.tensors import Arrays
from ..targets.machine import TargetMachine
from ..targets.target import device_kind, runnable_here, runs_here
from .interface import interface_of, symbols_of
from .workload import Workload


def export(
    workload: Workload,
    database: ms.Database | None,
    machine: TargetMachine,
    path: Path,
    given: Arrays,
) -> list[str]:
    """It is checked on the `given` arrays, and for the other inputs on those of the run.

    Returns what the check had to leave out.
    """
    check_exportable(path)
    signatures, references = interface_of(workload, given)
    unchecked = check_twins(workload, database, machine.target, path)
    mod = scheduled(workload, database, machine.target)
    return unchecked + write_library(mod, signatures, references(), machine, path)


def check_twins(
    workload: Workload, database: ms.Database | None, target: Target, path: Path
) -> list[str]:
    """Check under the tuned schedules what a model's library cannot show.

    That is each branch, and the probes where it is narrowed. Returns what had to be left out.
    """
    if (model := workload.model) is None:
        return []
    if not (twins := [twin for twin in (model.switchable, model.exact) if twin]):
        return list(model.unchecked)
    if not runs_here(target) and device_kind(target) != "cpu":
        return [*model.unchecked, "the branches that its inputs do not take, on the GPU"]
    try:
        here = runnable_here(target)
        dropped = [probe for twin in twins for probe in check(twin, database, here)]
    except Unsound as fault:
        raise TuningError(f"{path} was not written, for {fault}") from None
    return [*model.unchecked, *dropped]


def scheduled(workload: Workload, database: ms.Database | None, target: Target) -> Scheduled:
    """The module for a library, with its functions under their symbols."""
    if workload.model:
        return schedule(workload.model, database, target)
    if workload.kernels:
        return Scheduled(_with_ranges(workload, database, target), None)
    symbols = symbols_of([task.name for task in workload.tasks])
    funcs = {symbol: task.func for symbol, task in zip(symbols, workload.tasks, strict=True)}
    mod, _ = apply_schedules(tvm.IRModule(funcs), database, target, workload.experience)
    # Only now, for the symbol is part of the key by which a kernel's records are found.
    mod = tvm.IRModule({name: mod[name].with_attr("global_symbol", name) for name in funcs})
    return Scheduled(mod, None)


def _with_ranges(workload: Workload, database: ms.Database | None, target: Target) -> tvm.IRModule:
    kernels, funcs = workload.kernels, {}
    for (name, kernel), symbol in zip(kernels.items(), symbols_of(kernels), strict=True):
        best = partial(scheduled_kernel, name, database, target, workload.experience)
        func = assembled(kernel, best, target) if kernel.dimensions else best(kernel.func)
        funcs[symbol] = func.with_attr("global_symbol", symbol)
    return tvm.IRModule(funcs)
