"""From a workload and its records, for one CPU or several, to a deployment."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..deployment.files import Files
from ..deployment.writing import write_deployment
from ..errors import InputError
from ..layers.catalogue import layer_of
from ..program.linking import Build
from ..program.models import ARCHITECTURES
from ..program.program import Program, program_of
from ..runtime.metadata import Signature
from ..targets.machine import TargetMachine
from ..targets.target import architecture_of, cpu_name, features, resolve_target, threads_of
from ..workdir.database import best_secs
from ..workdir.directory import open_directory
from ..workdir.manifest import read_manifest
from .export import check_twins, scheduled
from .interface import interface_of
from .narrowing import Narrowing
from .resuming import as_stored
from .workload import Workload

logger = logging.getLogger(__name__)

AlsoFor = Sequence[str | os.PathLike[str]]


class _Checked(NamedTuple):
    program: Program
    unchecked: list[str]  # of its branches


def deploy(
    workload: Workload,
    database: ms.Database | None,
    machine: TargetMachine,
    path: Path,
    also_for: AlsoFor = (),
) -> tuple[list[Path], list[str]]:
    """Returns the files, and what the check had to leave out."""
    if not workload.model and len(workload.kernels or workload.tasks) > 1:
        raise InputError(f"a deployment holds one model or kernel, and {workload.name} has several")
    others, files = other_targets(machine.target, also_for), Files.at(path, machine.cc)
    (signature,), references = interface_of(workload, {})
    own = _program(workload, database, machine.target, signature, files.library)
    programs = [(own, machine.target)]
    for target, folder in others:
        if folder:
            programs.append((_tuned_in(folder, workload, target, signature), target))
        elif (
            workload.model
            and workload.model.exact
            and not _has_instructions(own.program, machine.target, target)
        ):
            exact = replace(workload, model=workload.model.exact)
            programs.append((_program(exact, database, machine.target, signature, path), target))
        else:
            programs.append((own, target))
    builds = sorted((Build(x.program, target) for x, target in programs), key=_merit, reverse=True)
    paths, dropped = write_deployment(builds, signature, references, machine.cc, files)
    return paths, [*(gap for x, _ in programs for gap in x.unchecked), *dropped]


def other_targets(own: Target, also_for: AlsoFor) -> list[tuple[Target, Path | None]]:
    """Each CPU's target, and its work directory if it has one."""
    if isinstance(also_for, str | os.PathLike):
        raise InputError(f"also_for must be a list, as in [{os.fspath(also_for)!r}]")
    if own.kind.name != "llvm" or architecture_of(own) not in ARCHITECTURES:
        raise InputError(f"a deployment is for CPUs of {' or '.join(ARCHITECTURES)}")
    others = [_other_target(own, os.fspath(item)) for item in also_for]
    targets = [own, *(target for target, _ in others)]
    cpus = list(map(cpu_name, targets))
    for target, cpu in zip(targets, cpus, strict=True):
        if target.kind.name != "llvm" or architecture_of(target) != architecture_of(own):
            raise InputError(f"one library cannot hold code for both {cpus[0]} and {cpu}")
        if cpus.count(cpu) > 1:
            raise InputError(f"the deployment would have code for {cpu} twice")
    return others


def _other_target(own: Target, text: str) -> tuple[Target, Path | None]:
    if (folder := Path(text).expanduser()).is_dir() or os.sep in text:
        if not (folder.is_dir() and (manifest := read_manifest(folder))):
            raise InputError(f"{folder} is not a work directory of tvm_droplet")
        return Target(manifest.target), folder
    triple = {key: str(own.attrs[key]) for key in ["mtriple"] if key in own.attrs}
    config = {"kind": "llvm", "mcpu": text, **triple}
    return resolve_target(config, threads_of(own), remote=True), None


def _tuned_in(folder: Path, workload: Workload, target: Target, signature: Signature) -> _Checked:
    if workload.model and workload.for_target:
        workload = replace(workload.for_target(target), tolerance=workload.tolerance)
    with open_directory(folder, lambda _: target) as directory:
        workload = as_stored(workload, directory, target)
        record = directory.models.get(workload.name)
        if workload.tolerance:
            narrowed = Narrowing(workload, directory, target).checked()
            workload = workload.with_model(narrowed.model, target)
        if not any(best_secs(directory.database, task.mod) for task in workload.tasks):
            if not (record and record.mixtures.points):
                raise InputError(f"{folder} has no schedule for {workload.name}")
            logger.warning("%s was tuned for another tolerance: its code is untuned", folder)
        return _program(workload, directory.database, target, signature, folder)


def _program(
    workload: Workload,
    database: ms.Database | None,
    target: Target,
    signature: Signature,
    path: Path,
) -> _Checked:
    unchecked = check_twins(workload, database, target, path)
    mod, program = scheduled(workload, database, target)
    return _Checked(program or program_of(mod, signature, {}), unchecked)


def _has_instructions(program: Program, written_for: Target, target: Target) -> bool:
    """For its narrowed layers, which without them would be right, but slower than in float32."""
    cpu = Cpu.of(written_for)
    assert cpu is not None
    theirs = replace(cpu, features=frozenset(features(target)))
    layers = filter(None, (layer_of(kernel.func) for kernel in set(program.kernels)))
    return all(layer.microkernel.runs_on(theirs) for layer in layers if layer.is_rounded)


def _merit(build: Build) -> tuple[int, int]:
    cpu = Cpu.of(build.target)
    return cpu.bits if cpu else 0, len(features(build.target))
