"""Write a library, once it has passed its check on the machine that it is for."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tvm
from tvm.target import Target

from ..errors import InputError, TuningError, cause
from ..graph.relax_graph import constant_bytes, has_graph
from ..program.linking import Build
from ..program.models import link_model, metadata_for
from ..runtime.deployed import NativeEngine
from ..runtime.loading import load
from ..runtime.metadata import Metadata, Signature, as_c_source
from ..runtime.on_tvm import library_of
from ..runtime.snapshot import snapshot_of
from ..runtime.tensors import Arrays
from ..targets.linker import find_linker, link_library
from ..targets.machine import TargetMachine
from ..targets.rpc import load_remotely
from ..targets.target import architecture_of, cpu_name, device_kind, required_features, threads_of
from ..verify.on_trial import OnTrial
from ..verify.reference import Reference
from .build import compile_module
from .variants import Scheduled

_CHECK_LEASE_SECS = 1800.0
_CODE_BYTES = 1 << 17  # enough for a kernel, in its object file and in the library


def check_exportable(path: Path) -> None:
    """Refuse an export that is bound to fail. Cheap enough to call before tuning."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.is_file() and path.suffix != ".so":
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                raise InputError(f"will not write over {path}: it is not a library")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable directory")


def write_library(
    scheduled: Scheduled,
    signatures: Sequence[Signature],
    references: Iterable[Iterable[Reference]],
    machine: TargetMachine,
    path: Path,
) -> list[str]:
    """Build, link and check a scheduled module beside `path`, and only then replace that.

    Returns the probes that had to be dropped.
    """
    (mod, program), target = scheduled, machine.target
    linker = find_linker(machine.cc, target)
    metadata = metadata_for(signatures[0], target) if program else _for_tvm(mod, signatures, target)
    with scratch_beside(path) as folder:
        draft = folder / "library.so"
        if program:
            _require_room(folder, 2 * _CODE_BYTES)
            link_model(Build(program, target), mod["main"], metadata, linker, draft)
        else:
            _link_for_tvm(mod, target, metadata, linker, draft)
        try:
            fault, dropped = examine(_open(draft, metadata, machine), signatures, references)
        except (TuningError, InputError):
            raise
        except Exception as error:  # TVM and its RPC client raise many types
            raise TuningError(f"the library could not be checked: {cause(error)}") from error
        if fault:
            raise TuningError(f"{path} was not written, for {fault}")
        os.replace(draft, path)
    return dropped


def _for_tvm(mod: tvm.IRModule, signatures: Sequence[Signature], target: Target) -> Metadata:
    on_cpu = device_kind(target) == "cpu"
    return Metadata(
        "model" if has_graph(mod) else "kernels",
        signatures,
        threads_of(target) if on_cpu else 1,
        architecture_of(target),
        cpu_name(target),
        required_features(target),
        gpu=None if on_cpu else str(target.attrs["arch"]),
    )


def _link_for_tvm(
    mod: tvm.IRModule, target: Target, metadata: Metadata, linker: list[str], library: Path
) -> None:
    try:
        module = compile_module(mod, target)
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error
    _require_room(library.parent, 2 * constant_bytes(mod) + _CODE_BYTES * len(mod.functions))
    source = library.with_name("metadata.c")
    source.write_text(as_c_source(metadata))
    try:
        link_library(module, library, linker, [source])
    except (RuntimeError, OSError) as error:
        raise TuningError(f"linking the library failed: {cause(error)}") from error


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=path.absolute().parent, prefix=".export-") as folder:
            # Ctrl-C in a long call of LLVM ends this process at once, and so closes the pipe.
            sweep = ["sh", "-c", 'read _; rm -rf -- "$0"', folder]
            with subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
                try:
                    yield Path(folder)
                finally:
                    sweeper.kill()  # a forked process may hold the pipe too
    except OSError as error:
        raise TuningError(f"cannot write {path}: {error.strerror or error}") from None


def _require_room(folder: Path, size: int) -> None:
    """LLVM ends the process when one of its writes fails."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(0, size, _CODE_BYTES):
            file.write(bytes(_CODE_BYTES))


def _open(path: Path, metadata: Metadata, machine: TargetMachine) -> OnTrial:
    if machine.tracker is not None:
        session = machine.tracker.wait_for_server(_CHECK_LEASE_SECS)
        module, device = load_remotely(session, path), session.device(metadata.device)
        return OnTrial(library_of(module, metadata, device, None))
    if not metadata.prefix:
        return OnTrial(load(path))
    with snapshot_of(path) as file:
        return OnTrial.native(metadata.functions[0], NativeEngine(file, None))


def examine(
    trial: OnTrial, signatures: Sequence[Signature], references: Iterable[Iterable[Reference]]
) -> tuple[str | None, list[str]]:
    """The first fault, if there is one, and the probes that had to be dropped."""
    dropped: list[str] = []
    for signature, its_references in zip(signatures, references, strict=True):
        for reference in trial.rounds(its_references):
            verdict = trial.judge(reference, partial(_run, trial, signature))
            if verdict.fault:
                return f"{signature.name} is wrong: {verdict.fault}", dropped
            if verdict.dropped:
                dropped.append(verdict.dropped)
    return None, dropped


def _run(trial: OnTrial, signature: Signature, arrays: Arrays) -> list[np.ndarray]:
    """A kernel's references also have values for its outputs."""
    inputs = {spec.name: arrays[spec.name] for spec in signature.inputs}
    return trial.library[signature.name].run(inputs)
