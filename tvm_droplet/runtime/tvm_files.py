"""Open a library that runs on TVM's runtime: kernels, or a model in its virtual machine."""

import contextlib
import ctypes
import mmap
from pathlib import Path

import tvm
import tvm_ffi

from ..errors import InputError
from . import cuda
from .host import architecture, missing_features
from .library import Library, Origin
from .metadata import Metadata
from .on_tvm import library_of
from .snapshot import Snapshot, close_code


def library_on_tvm(file: Snapshot, origin: Origin, threads: int) -> Library:
    metadata = file.metadata
    _require_its_machine(file.path, metadata)
    is_parallel = file.data.find(b"TVMBackendParallelLaunch\0") >= 0
    module, device = _module_in(file), tvm.device(metadata.device)
    return library_of(module, metadata, device, threads if is_parallel else None, origin)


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
