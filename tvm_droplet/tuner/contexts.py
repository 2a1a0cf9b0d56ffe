"""MetaSchedule's tuning contexts and its log, without its 17 s of imports and its printing."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.logging import get_logging_func
from tvm.target import Target

from ..errors import writing_to
from ..schedules.spaces import space_generator
from ..targets.host import usable_cores
from .workload import Task

_TVM_LOGGER = "tvm.s_tir.meta_schedule"
_IN_NOTEBOOK = "s_tir.meta_schedule.using_ipython"


def make_context(task: Task, target: Target, strategy: Any, seed: int) -> ms.TuneContext:
    """The Python constructor would import every tensor intrinsic, whatever the target."""
    log = get_logging_func(logging.getLogger(f"{_TVM_LOGGER}.tasks"))
    context = _ffi_api.TuneContext(
        task.mod,
        target,
        space_generator(task, target),
        strategy,
        task.name,
        usable_cores(),
        seed,
        log,
    )
    with target:
        _ffi_api.TuneContextInitialize(context)
    return context


@contextlib.contextmanager
def tvm_log_in(folder: Path) -> Iterator[None]:
    """Send MetaSchedule's log to a file, and keep it from drawing tables in a notebook."""
    logger = logging.getLogger(_TVM_LOGGER)
    saved = logger.handlers, logger.level, logger.propagate
    in_notebook = tvm_ffi.get_global_func(_IN_NOTEBOOK)
    with writing_to(folder):
        handler = _QuietFileHandler(folder / "tvm.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    tvm_ffi.register_global_func(_IN_NOTEBOOK, lambda: False, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(_IN_NOTEBOOK, in_notebook, override=True)
        logger.handlers, level, logger.propagate = saved
        logger.setLevel(level)
        with contextlib.suppress(OSError):
            handler.close()


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, when a record cannot be stored."""
