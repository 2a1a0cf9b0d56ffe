"""The vector width and the threads that a library runs with."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import tvm
from tvm.target import Target

from ..targets.host import allowed_cpus
from ..targets.target import features

_Result = TypeVar("_Result")
_SHARE_ALL_CORES = -3  # TVM's affinity mode kSpecifyThreadShareAllCore
_this_thread = threading.local()


def vector_bits(target: Target) -> int:
    available = features(target)
    return 512 if "avx512f" in available else 256 if "avx" in available else 128


def thread_count(target: Target) -> int:
    return int(target.attrs.get("num-cores", 0)) or len(_usable_cores())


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


@cache
def _usable_cores() -> tuple[int, ...]:
    return tuple(allowed_cpus())
