"""Load an exported library."""

import contextlib
import ctypes
import logging
import mmap
import os
from pathlib import Path

import tvm
import tvm_ffi

from ..errors import InputError, require_count
from . import cuda
from .cores import thread_count
from .deployed import deployed_library
from .host import architecture, missing_features
from .library import Library, Origin
from .metadata import DEPLOYMENT, Metadata
from .on_tvm import library_of
from .snapshot import Snapshot, close_code, snapshot_of
from .threads import usable_threads

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Library:
    """Open an exported or deployed library. It is native code: load only files that you trust.

    Each call runs on `threads` threads: by default those that it was tuned for, or fewer if
    ``TVM_NUM_THREADS`` says so. It never gets more than the process has cores.
    """
    threads = require_count("threads", threads)
    with snapshot_of(Path(path).expanduser()) as file:
        metadata, origin = file.metadata, Origin(load, file.path.absolute(), file.stamp, threads)
        share = threads_for(metadata, threads)
        if threads is None and share < metadata.threads:
            logger.warning(
                "%s was tuned for %d threads, and gets only %d here", path, metadata.threads, share
            )
        if metadata.kind != DEPLOYMENT:
            _require_its_machine(file.path, metadata)
        if metadata.prefix:
            return deployed_library(file, origin)
        is_parallel = file.data.find(b"TVMBackendParallelLaunch\0") >= 0
        module = _module_in(file)
    device = tvm.device(metadata.device)
    return library_of(module, metadata, device, share if is_parallel else None, origin)


def threads_for(metadata: Metadata, asked: int | None = None) -> int:
    return usable_threads(asked or min(metadata.threads, thread_count(None, metadata.threads)))


def _require_its_machine(path: Path, metadata: Metadata) -> None:
    if metadata.architecture != architecture():
        raise InputError(
            f"{path} is for {metadata.architecture}, and this machine is {architecture()}"
        )
    if missing := missing_features(metadata.cpu_features):
        raise InputError(f"{path} is for {metadata.cpu}, and this CPU lacks {', '.join(missing)}")
    if metadata.gpu and (obstacle := cuda.obstacle(metadata.gpu)):
        raise InputError(f"{path} is for an {metadata.gpu} GPU, and {obstacle}")
    if metadata.gpu:
        cuda.choose_compiler(required=False)


def _module_in(file: Snapshot) -> tvm.runtime.Module:
    """Unlike ``load_module``, this takes any name, and lets the module go with its last user."""
    code = file.open_code()
    try:
        module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(file.alias, "so")
        if hasattr(code, "__tvm_ffi__library_bin"):
            _discard(file.data, ctypes.c_uint64.in_dll(code, "__tvm_ffi__library_bin"))
    except RuntimeError as error:
        raise file.unloadable(error) from None
    finally:
        close_code(code)
    return module


def _discard(data: mmap.mmap, length: ctypes.c_uint64) -> None:
    """Free the stored weights, which follow their length, now that TVM has copied them."""
    page = mmap.PAGESIZE
    if length.value > 2 * page:
        start = data.find(ctypes.string_at(ctypes.addressof(length), page))
        first, last = start // page + 1, (start + length.value) // page
        with contextlib.suppress(OSError):  # some sandboxes cannot, and they then stay
            data.madvise(mmap.MADV_REMOVE, first * page, (last - first) * page)
