"""The one-file library: writing one that has passed its check, and loading one."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support.cc import create_shared, get_cc
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..errors import InputError, TuningError
from ..target import architecture, features, host_target, missing_features, runs_here
from . import cpu
from .failures import cause
from .metadata import Metadata, Signature, as_c_source, read_metadata
from .runtime import Library, kernel_function, model_function
from .tensors import TensorSpec

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike[str]) -> Library:
    """Open an exported library, which then runs on the threads that it was tuned for.

    A library is native code: load only files that you trust.
    """
    path = Path(path)
    metadata = read_metadata(path)
    if metadata.architecture != architecture():
        raise InputError(
            f"{path} is for {metadata.architecture}, and this machine is {architecture()}"
        )
    if missing := missing_features(metadata.cpu_features):
        raise InputError(f"{path} is for {metadata.cpu}, and this CPU lacks {', '.join(missing)}")
    threads = cpu.usable_threads(metadata.threads)
    if threads < metadata.threads:
        logger.warning(
            "%s was tuned for %d threads, and gets only %d here", path, metadata.threads, threads
        )
    with tempfile.TemporaryDirectory() as folder:
        # The loader remembers paths, and would return the old code of a file exported anew.
        alias = Path(folder, "library.so")
        alias.symlink_to(path.resolve())
        try:
            module = tvm_ffi.load_module(alias)
        except RuntimeError as error:
            raise InputError(f"cannot load {path}: {cause(error)}") from None
    return _wrap(module, metadata.kind, metadata.functions, threads)


def export_kernels(
    functions: Mapping[str, PrimFunc],
    outputs: Mapping[str, Sequence[int]],
    target: Target,
    path: str | os.PathLike[str],
    *,
    verify: Callable[[Library], None],
    cc: str | None = None,
) -> None:
    """Write scheduled kernels to ``path``, unless ``verify`` raises on the loaded result.

    ``outputs`` gives the positions of each function's output parameters.
    """
    signatures = [_kernel_signature(name, func, outputs[name]) for name, func in functions.items()]
    mod = tvm.IRModule(
        {s.symbol: functions[s.name].with_attr("global_symbol", s.symbol) for s in signatures}
    )
    write_library(
        lambda machine: tvm.tirx.build(mod, target=machine),
        "kernels",
        signatures,
        target,
        Path(path),
        verify=verify,
        cc=cc,
    )


def check_exportable(target: Target, path: str | os.PathLike[str], cc: str | None = None) -> None:
    """Refuse an export that is bound to fail. Cheap enough to call before tuning."""
    path = Path(path)
    if target.kind.name != "llvm":
        raise InputError(f"only CPU targets can be exported, not {target.kind.name}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.is_file() and path.suffix != ".so":
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                raise InputError(f"will not write over {path}: it is not a library")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable directory")
    if cc is None and architecture(target) != architecture():
        raise InputError(f"a library for {architecture(target)} needs a cross-compiler (cc=)")
    compiler = cc or get_cc()
    if compiler is None or shutil.which(compiler) is None:
        raise InputError(f"linking a library needs a C compiler: {compiler or 'cc'} is not on PATH")


def write_library(
    build: Callable[[Target], tvm.runtime.Module],
    kind: str,
    signatures: Sequence[Signature],
    target: Target,
    path: Path,
    *,
    verify: Callable[[Library], None],
    cc: str | None,
) -> None:
    """Build, link and verify beside ``path``, and only then replace it."""
    check_exportable(target, path, cc)
    metadata = Metadata(
        kind,
        tuple(signatures),
        cpu.thread_count(target),
        architecture(target),
        str(target.attrs.get("mcpu", "generic")),
        tuple(features(target)),
    )
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft = Path(folder, "library.so").absolute()
        _link(_built(build, target), metadata, draft, cc)
        if runs_here(target):
            verify(load(draft))
        else:
            logger.warning(
                "%s cannot run here, so its schedules are checked in a build for this CPU", path
            )
            host = host_target()
            verify(_wrap(_built(build, host), kind, signatures, cpu.thread_count(host)))
        os.replace(draft, path)


def _built(build: Callable[[Target], tvm.runtime.Module], target: Target) -> tvm.runtime.Module:
    try:
        return build(target)
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error


def _link(module: tvm.runtime.Module, metadata: Metadata, path: Path, cc: str | None) -> None:
    source = path.with_name("metadata.c")
    source.write_text(as_c_source(metadata))
    try:
        module.export_library(str(path), fcompile=create_shared, addons=[str(source)], cc=cc)
    except (RuntimeError, OSError) as error:
        raise TuningError(f"linking the library failed: {cause(error)}") from error


def _wrap(
    module: tvm.runtime.Module, kind: str, signatures: Sequence[Signature], threads: int
) -> Library:
    wrap = model_function if kind == "model" else kernel_function
    return Library({signature.name: wrap(module, signature, threads) for signature in signatures})


def _kernel_signature(name: str, func: PrimFunc, positions: Sequence[int]) -> Signature:
    specs: list[TensorSpec] = []
    for param in func.params:
        if not tvm.tirx.is_buffer_var(param):
            raise InputError(f"cannot export {name}: its argument {param.name} is not a tensor")
        label = param.name
        if any(spec.name == label for spec in specs):  # unnamed TE placeholders share one name
            label = f"{label}_{len(specs)}"
        specs.append(TensorSpec(label, tuple(map(int, param.shape)), str(param.dtype)))
    return Signature(
        name,
        re.sub(r"\W", "_", name, flags=re.ASCII),
        tuple(spec for position, spec in enumerate(specs) if position not in positions),
        tuple(specs[position] for position in positions),
        tuple(positions),
    )
