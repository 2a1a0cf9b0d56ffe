"""The threads on which TVM's runtime runs a library.

TVM gives each calling thread a pool of its own, which outlives that thread, cannot grow, and hangs
after a fork. So calls are handed to a few lasting threads of ours, the lanes.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import LifoQueue, SimpleQueue
from typing import TypeVar

import tvm

from .cores import allowed_cpus, usable_cores

_Result = TypeVar("_Result")
_SHARE_ALL_CORES = -3  # TVM's affinity mode kSpecifyThreadShareAllCore

# Read once, for TVM ties a new pool's threads to the machine's first cores until told otherwise.
_cpus, _cores = cache(allowed_cpus), cache(usable_cores)
_lanes: dict[int, "LifoQueue[_Lane]"] = {}


def call_on_threads(threads: int, work: Callable[[], _Result]) -> _Result:
    """Call ``work`` with TVM's pool at ``threads``. As many calls as cores run side by side."""
    if (idle := _lanes.get(threads)) is None:
        # The latest first, whose pool is still spinning, and whose caches are warm.
        idle = LifoQueue()
        for _ in range(max(2, _cores())):
            idle.put(_Lane(min(threads, _cores()), idle))
        idle = _lanes.setdefault(threads, idle)
    return idle.get().call(work)


def use_every_kind_of_core(threads: int) -> None:
    """On a CPU with two kinds of core, TVM's default pool stops at the fast ones."""
    if tvm.runtime.num_threads() < (threads := min(threads, len(_cpus()))):
        _configure_pool(threads, _cpus())


class _Lane:
    def __init__(self, threads: int, idle: "LifoQueue[_Lane]") -> None:
        self._threads, self._idle, self._cpus = threads, idle, _cpus()
        self._jobs: SimpleQueue[tuple[Callable[[], object], SimpleQueue]] = SimpleQueue()
        # An executor's would refuse the calls of threads that outlive the main one.
        self._thread = threading.Thread(target=self._serve, name="tvm_droplet", daemon=True)

    def call(self, work: Callable[[], _Result]) -> _Result:
        reply: SimpleQueue = SimpleQueue()
        try:
            if self._thread.ident is None:
                self._thread.start()
        except RuntimeError:  # the system allows no more threads
            self._idle.put(self)
            raise
        self._jobs.put((work, reply))
        outcome = [reply.get()]  # popped, or an error's traceback would keep a cycle
        if isinstance(outcome[0], BaseException):
            raise outcome.pop()
        return outcome.pop()

    def _serve(self) -> None:
        _configure_pool(self._threads, self._cpus[: self._threads])  # it starts one for each
        _configure_pool(self._threads, self._cpus)
        while True:
            work, reply = self._jobs.get()
            outcome = []
            try:
                outcome.append(work())
            except BaseException as error:
                outcome.append(error)
            del work  # it holds the library
            self._idle.put(self)
            reply.put(outcome.pop())


def _configure_pool(threads: int, cpus: list[int]) -> None:
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_SHARE_ALL_CORES, threads, [str(cpu) for cpu in cpus])


def _forget_the_parent() -> None:
    _lanes.clear()
    _cpus.cache_clear()
    _cores.cache_clear()


os.register_at_fork(after_in_child=_forget_the_parent)
