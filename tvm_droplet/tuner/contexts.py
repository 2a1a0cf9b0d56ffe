"""MetaSchedule's tuning contexts and its log, without its slow imports and its printing."""

import contextlib
import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import tvm_ffi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.logging import get_logging_func
from tvm.target import Target

from ..errors import writing_to
from ..loops.nests.stages import Nest
from ..report.progress import redirected
from ..runtime.cores import usable_cores
from .design_spaces import space_generator
from .workload import Task

_TVM_LOGGER = "tvm.s_tir.meta_schedule"
_RETRY_SECS = 0.005
_IN_NOTEBOOK = "s_tir.meta_schedule.using_ipython"


def make_context(
    task: Task, target: Target, strategy: ms.SearchStrategy, seed: int, nest: Nest | None = None
) -> ms.TuneContext:
    """The Python constructor would import every tensor intrinsic, whatever the target."""
    log = get_logging_func(logging.getLogger(f"{_TVM_LOGGER}.tasks"))
    spaces, cores = space_generator(task.func, target, nest), usable_cores()
    context = _ffi_api.TuneContext(task.mod, target, spaces, strategy, task.name, cores, seed, log)
    with target:
        _ffi_api.TuneContextInitialize(context)
    return context


@contextlib.contextmanager
def tvm_log_in(folder: Path) -> Iterator[None]:
    """Send MetaSchedule's log to a file, and keep it from drawing tables in a notebook."""
    in_notebook = tvm_ffi.get_global_func(_IN_NOTEBOOK)
    with writing_to(folder):
        handler = _QuietFileHandler(folder / "tvm.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))
    tvm_ffi.register_global_func(_IN_NOTEBOOK, lambda: False, override=True)
    try:
        with redirected(logging.getLogger(_TVM_LOGGER), handler, logging.INFO):
            yield
    finally:
        tvm_ffi.register_global_func(_IN_NOTEBOOK, in_notebook, override=True)


@contextlib.contextmanager
def sparing_tvms_logging() -> Iterator[None]:
    """MetaSchedule logs from a C++ destructor, where a `KeyboardInterrupt` aborts the process."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if f"{_TVM_LOGGER}.logging" not in modules:
            raise KeyboardInterrupt
        threading.Timer(_RETRY_SECS, signal.pthread_kill, [threading.get_ident(), number]).start()

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            if is_main and signal.getsignal(number) is signal.default_int_handler:
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, when a record cannot be stored."""
