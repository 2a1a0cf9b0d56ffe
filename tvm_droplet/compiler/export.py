"""Write a library, once it has passed its check on the machine that it is for."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tvm
from tvm.tirx import PrimFunc

from ..errors import InputError, TuningError
from ..runtime import threads as cpu
from ..runtime.library import Library
from ..runtime.loading import load, wrap
from ..runtime.metadata import Metadata, Signature, as_c_source
from ..runtime.tensors import TensorSpec
from ..targets.linker import find_linker, link_library
from ..targets.machine import Destination
from ..targets.sites import RemoteSite
from ..targets.target import architecture, cpu_of, device_kind, features, lowering
from .failures import cause

_CHECK_LEASE_SECS = 1800.0


def export_kernels(
    functions: Mapping[str, PrimFunc],
    outputs: Mapping[str, Sequence[int]],
    destination: Destination,
    path: str | os.PathLike[str],
    *,
    verify: Callable[[Library], None],
) -> None:
    """Write scheduled kernels to ``path``, unless ``verify`` raises on the loaded result.

    ``outputs`` gives the positions of each function's output parameters.
    """
    signatures = [_kernel_signature(name, func, outputs[name]) for name, func in functions.items()]
    mod = tvm.IRModule(
        {s.symbol: functions[s.name].with_attr("global_symbol", s.symbol) for s in signatures}
    )
    write_library(
        lambda: tvm.tirx.build(mod, target=destination.target),
        *("kernels", signatures, destination, Path(path)),
        verify=verify,
    )


def check_exportable(path: str | os.PathLike[str]) -> None:
    """Refuse an export that is bound to fail. Cheap enough to call before tuning."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.is_file() and path.suffix != ".so":
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                raise InputError(f"will not write over {path}: it is not a library")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable directory")


def write_library(
    build: Callable[[], tvm.runtime.Module],
    kind: str,
    signatures: Sequence[Signature],
    destination: Destination,
    path: Path,
    *,
    verify: Callable[[Library], None],
) -> None:
    """Build, link and verify beside ``path``, and only then replace it."""
    check_exportable(path)
    target = destination.target
    linker, on_cpu = find_linker(destination.cc, target), device_kind(target) == "cpu"
    metadata = Metadata(
        kind,
        tuple(signatures),
        cpu.thread_count(target) if on_cpu else 1,
        architecture(target),
        str(cpu_of(target).attrs.get("mcpu", "generic")),
        tuple(features(target)),
        gpu=None if on_cpu else str(target.attrs["arch"]),
    )
    try:
        with lowering(target):
            module = build()
    except Exception as error:
        raise TuningError(f"compiling the library failed: {cause(error)}") from error
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft, source = Path(folder, "library.so").absolute(), Path(folder, "metadata.c").absolute()
        source.write_text(as_c_source(metadata))
        try:
            link_library(module, draft, linker, [source])
        except (RuntimeError, OSError) as error:
            raise TuningError(f"linking the library failed: {cause(error)}") from error
        if destination.tracker:
            site = RemoteSite(destination.tracker.wait_for_server(_CHECK_LEASE_SECS))
            _verify_remotely(site, draft, metadata, verify)
        else:
            verify(load(draft))
        os.replace(draft, path)


def _verify_remotely(
    site: RemoteSite, draft: Path, metadata: Metadata, verify: Callable[[Library], None]
) -> None:
    try:
        verify(wrap(site.load(draft), metadata, metadata.threads, site))
    except (TuningError, InputError):
        raise
    except Exception as error:  # TVM's RPC client raises many types
        raise TuningError(
            f"the library could not be checked on the device: {cause(error)}"
        ) from None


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
