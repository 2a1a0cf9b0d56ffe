"""Run a model with other kernels in the place of its own, without linking it again.

A stand-in has the model's threads, its weights and its arena, so it is timed just as it would run.
"""

import contextlib
import ctypes
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import writing_to
from ..program.linking import link_stand_ins
from ..runtime.deployed import NativeEngine
from ..runtime.snapshot import close_code
from ..targets.linker import find_linker

_HOOKS = [f"__TVMBackend{name}" for name in ("ParallelLaunch", "AllocWorkspace", "FreeWorkspace")]


class StandIn(NamedTuple):
    address: int
    code: ctypes.CDLL  # which stays loaded for as long as it is referred to


def load_stand_ins(objects: Mapping[str, bytes], engine: NativeEngine) -> dict[str, StandIn]:
    """From kernels' object files, by their symbols."""
    with writing_to("the temporary folder"), tempfile.TemporaryDirectory() as folder:
        link_stand_ins(objects, find_linker(), path := Path(folder, "stand_ins.so"))
        code = ctypes.CDLL(str(path))
    weakref.finalize(code, close_code, ctypes.CDLL(None, handle=code._handle)).atexit = False  # noqa: SLF001
    share_runtime(engine.code, code)
    entries = {x: ctypes.c_char.in_dll(code, f"__tvm_ffi_{x}") for x in objects}
    return {symbol: StandIn(ctypes.addressof(entry), code) for symbol, entry in entries.items()}


def share_runtime(runtime: ctypes.CDLL, kernels: ctypes.CDLL) -> None:
    """Give kernels the threads and the scratch memory of a library's runtime."""
    for name in filter(lambda name: hasattr(kernels, name), _HOOKS):
        ctypes.c_void_p.in_dll(kernels, name).value = ctypes.c_void_p.in_dll(runtime, name).value


@contextlib.contextmanager
def standing_in(
    engine: NativeEngine, launches: int, by_launch: Mapping[int, StandIn]
) -> Iterator[None]:
    """`launches` is how many the model has."""
    table = (ctypes.c_void_p * launches)()
    for number, stand_in in by_launch.items():
        table[number] = stand_in.address
    pointer = ctypes.c_void_p.in_dll(engine.code, "stand_ins")
    pointer.value = ctypes.addressof(table)
    try:
        yield
    finally:
        pointer.value = None
