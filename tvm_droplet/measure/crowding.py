"""Notice when other programs take the cores that kernels are timed on."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import psutil

from ..runtime.cores import allowed_cpus

logger = logging.getLogger(__name__)

_WINDOW_SECS = 1.5  # the kernel counts CPU time in ticks, so a shorter window is mostly rounding
_TOLERATED_CORES = 0.35


class CrowdingWatch:
    def __init__(self) -> None:
        self._watched_secs = self._foreign_secs = 0.0
        self._warned = False

    @contextlib.contextmanager
    def watching(self, threads: int, worker_cpu_secs: Callable[[], float]) -> Iterator[None]:
        start, busy = time.monotonic(), _busy_secs()
        ours, workers = time.process_time(), worker_cpu_secs()
        yield
        worked = worker_cpu_secs() - workers
        if self._warned:
            return
        self._watched_secs += time.monotonic() - start
        self._foreign_secs += _busy_secs() - busy - worked - (time.process_time() - ours)
        if self._watched_secs < _WINDOW_SECS:
            return
        foreign_cores = self._foreign_secs / self._watched_secs
        self._watched_secs = self._foreign_secs = 0.0
        if foreign_cores > max(len(allowed_cpus()) - threads, 0) + _TOLERATED_CORES:
            self._warned = True
            logger.warning(
                "other programs keep %.1f cores busy while kernels are timed; "
                "the times will be noisy, and the winner may not be the fastest",
                foreign_cores,
            )


def _busy_secs() -> float:
    cpus = psutil.cpu_times(percpu=True)
    ours = [cpus[index] for index in allowed_cpus() if index < len(cpus)]
    return sum(cpu.user + cpu.nice + cpu.system for cpu in ours)
