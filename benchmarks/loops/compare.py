"""Tuned plain loops against gcc, NumPy, and the search without its descent.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import tvm

import tvm_droplet
from benchmarks.common.kept import RUNS, KeptRun, forget
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import mean_with_interval
from benchmarks.kernels.tuners import explore_only
from benchmarks.loops import in_c
from benchmarks.loops.kernels import CASES, DEVELOPMENT, HELD_OUT, inputs_of
from tvm_droplet.measure.turns import in_turns

FOLDER = RUNS / "loops"
SECS, ROUNDS = 20.0, 8
OURS, UNTUNED, EXPLORING = "tuned", "untuned", "without the descent"
GCC, NUMPY = "gcc", "NumPy"


@dataclass(frozen=True)
class Tuned(KeptRun):
    kernel: str
    side: str

    @property
    def folder(self) -> Path:
        return FOLDER / self.kernel / self.side

    def ensure(self) -> Path:
        """Its library."""
        if not self.is_done:
            self._begin()
            start = time.monotonic()
            with (self.folder / "output.log").open("w") as log:
                command = [sys.executable, "-m", __spec__.name, "--tune", self.kernel, self.side]
                subprocess.run(command, stdout=log, stderr=log, check=True)
            self._end({"wall_secs": time.monotonic() - start})
        return self.folder / "kernel.so"

    def tune(self) -> None:
        if self.side == EXPLORING:
            explore_only()
        case = CASES[self.kernel]
        budget = {"trials": 0} if self.side == UNTUNED else {"time_limit": SECS}
        result = tvm_droplet.tune(case.func, work_dir=self.folder, inputs=inputs_of(case), **budget)
        print(result)
        result.export(self.folder / "kernel.so")


def timed(kernel: str, libraries: dict[str, Path]) -> dict[str, float]:
    """Every call starts from the same values, and only the call is timed."""
    case, arrays = CASES[kernel], list(inputs_of(CASES[kernel]).values())
    tensors = list(map(tvm.runtime.tensor, arrays))
    own = [array.copy() for array in arrays]
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    calls = {GCC: partial(in_c.compiled(case.func, FOLDER / kernel).kernel, *addresses)}
    for side, path in libraries.items():
        calls[side] = partial(tvm.runtime.load_module(str(path))[kernel], *tensors)
    results = []
    for call in calls.values():
        _sample(call, list(zip(tensors, arrays, strict=True)))
        results.append([tensor.numpy() for tensor in tensors])
        for ours, theirs in zip(results[-1], results[0], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)
    written = [
        (t, a) for t, a, end in zip(tensors, arrays, results[0], strict=True) if (a != end).any()
    ]
    samplers = {side: partial(_sample, call, written) for side, call in calls.items()}
    if case.in_numpy:
        samplers[NUMPY] = partial(_sample, partial(case.in_numpy, *own), [])
    return in_turns(samplers, ROUNDS)


def _sample(call: Callable[[], object], restored: list) -> float:
    for tensor, array in restored:
        tensor.copyfrom(array)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    sides = OURS, UNTUNED, EXPLORING
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--development", action="store_const", dest="kernels", const=list(DEVELOPMENT)
    )
    parser.add_argument(
        "--sides", nargs="+", choices=sides, default=sides, help="the first is ours"
    )
    parser.add_argument("--fresh", action="store_true", help="tune these sides again")
    parser.add_argument("--tune", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tune:
        return Tuned(*options.tune).tune()
    if options.fresh:
        forget(
            FOLDER, *(f"{kernel}/{side}" for kernel in options.kernels for side in options.sides)
        )
    libraries = {
        x: {side: Tuned(x, side).ensure() for side in options.sides} for x in options.kernels
    }
    (ours, *others), gains = options.sides, {}
    peers = [GCC, NUMPY, *others]
    header(f"speed-up over, with gcc {in_c.FLAGS}", "ours, ms", *peers)
    for kernel in options.kernels:
        secs = timed(kernel, libraries[kernel])
        gains[kernel] = {side: own / secs[ours] for side, own in secs.items()}
        cells = (f"{gains[kernel][side]:.2f}" if side in secs else "" for side in peers)
        row(kernel, f"{1e3 * secs[ours]:.3g}", *cells)
    for label, group in ("all", CASES), ("held out", HELD_OUT):
        columns = (
            [x[side] for name, x in gains.items() if name in group and side in x] for side in peers
        )
        row(label, "", *(mean_with_interval(column) if column else "" for column in columns))
    return None


if __name__ == "__main__":
    main()
