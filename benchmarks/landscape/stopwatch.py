"""Build one schedule with stock TVM and time it carefully. This runs in a worker."""

from __future__ import annotations

import math
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tvm
from tvm.target import Target

from tvm_droplet.loops.default import plain_schedule
from tvm_droplet.measure.compiler import Compiler
from tvm_droplet.targets.linker import find_linker

LIMIT_SECS = 15.0  # of CPU time, to build a schedule and to call it once
_SAMPLE_SECS = 1e-3
_CONTENDER = 1.5  # times the fastest so far, below which a schedule gets all the rounds
_ROUNDS, _ROUNDS_OF_A_LOSER = 9, 2
_LONG_SECS = 0.02  # a loser's call that is long enough to be its only sample

Sampler = Callable[[], float]


class Stopwatch:
    """It reads the thread's CPU time, which another busy process does not add to.

    What drifts even so is the core's own speed. So each schedule is timed in turns with one
    yardstick, the kernel's default schedule, and its time is given in units of that.
    """

    def open(self, mod: tvm.IRModule, target: str) -> None:
        rng, func = np.random.default_rng(0), mod["main"]
        self._target = target
        self._tensors = [
            tvm.runtime.tensor(rng.random([int(n) for n in parameter.shape], "float32"))
            for parameter in func.params
        ]
        self._yardstick, _ = self._sampler(plain_schedule(func, Target(target)).mod)

    def time(self, mod: tvm.IRModule, fastest: float) -> tuple[float, float]:
        """Its time in yardsticks, and the seconds that it took to build and call once."""
        start = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, LIMIT_SECS)  # which ends this worker
        try:
            sample, first_secs = self._sampler(mod)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        cost = time.thread_time() - start
        unit = min(self._yardstick(), self._yardstick())
        if first_secs > _LONG_SECS and first_secs / unit > 2 * _CONTENDER * fastest:
            return first_secs / unit, cost
        ratios = [sample() / self._yardstick() for _ in range(_ROUNDS_OF_A_LOSER)]
        if min(ratios) < _CONTENDER * fastest:
            ratios += [sample() / self._yardstick() for _ in range(_ROUNDS - len(ratios))]
        return statistics.median(ratios), cost

    def _sampler(self, mod: tvm.IRModule) -> tuple[Sampler, float]:
        """With the seconds of a first call."""
        with tempfile.TemporaryDirectory() as folder:
            path = Compiler().build(mod, self._target, Path(folder), find_linker(None), False)
            module = tvm.runtime.load_module(path)
        function = module[module.entry_name]

        def secs_of(calls: int) -> float:
            start = time.thread_time()
            for _ in range(calls):
                function(*self._tensors)
            return (time.thread_time() - start) / calls

        first_secs = secs_of(1)
        calls = math.ceil(_SAMPLE_SECS / first_secs)
        return lambda: secs_of(calls), first_secs
