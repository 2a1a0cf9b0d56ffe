"""The threads that a library runs with."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import tvm

from .host import allowed_cpus

_Result = TypeVar("_Result")
_SHARE_ALL_CORES = -3  # TVM's affinity mode kSpecifyThreadShareAllCore
_this_thread = threading.local()
_usable_cores = cache(allowed_cpus)


def usable_threads(wanted: int) -> int:
    return min(wanted, len(_usable_cores()))


def call_on_threads(threads: int, work: Callable[[], _Result]) -> _Result:
    """Call ``work`` with TVM's pool at ``threads``; left alone, TVM takes half the cores."""
    if _resize_pool(threads):
        return work()

    def resize_and_work() -> _Result:
        _resize_pool(threads)
        return work()

    # A pool belongs to a thread and cannot grow, and other code has started this one too small.
    return _spare_thread(os.getpid()).submit(resize_and_work).result()


def use_every_kind_of_core(threads: int) -> None:
    """On a CPU with two kinds of core, TVM's default pool stops at the fast ones."""
    if tvm.runtime.num_threads() < usable_threads(threads):
        _resize_pool(threads)


def _resize_pool(threads: int) -> bool:
    # Asking for the size starts the pool, so the first call must configure it unasked.
    if getattr(_this_thread, "configured", False) and tvm.runtime.num_threads() == threads:
        return True
    cores = _usable_cores()
    threads = min(threads, len(cores))
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_SHARE_ALL_CORES, threads, [str(core) for core in cores])
    _this_thread.configured = True
    return bool(tvm.runtime.num_threads() == threads)


@cache
def _spare_thread(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"tvm_droplet-{process_id}")
