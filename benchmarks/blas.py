"""The tuned matmul beside OpenBLAS and this machine's peak. ``kernels.py`` runs it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tvm
from retiming import Stage, best_schedule
from runs import SPECS, TARGET, THREADS, TuningRun
from tables import header, row
from tvm.s_tir.analysis import estimate_tir_flops

from tvm_droplet.measure.turns import in_turns
from tvm_droplet.schedules.registers import vector_unit_of
from tvm_droplet.zoo.kernels import make_kernel

_ACCUMULATORS, _STEPS = 12, 100_000_000
_PEAK_SOURCE = """
#include <stdio.h>
#include <time.h>
typedef float vector __attribute__((vector_size(BYTES)));
volatile float half = 0.5f, sink;
int main(void) {
  vector sums[ACCUMULATORS], factor = (vector){0} + half;
  struct timespec start, end;
  for (int i = 0; i < ACCUMULATORS; i++) sums[i] = factor * (float)i;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long step = 0; step < STEPS; step++)
    _Pragma("GCC unroll 16")
    for (int i = 0; i < ACCUMULATORS; i++) sums[i] = sums[i] * factor + factor;
  for (int i = 1; i < ACCUMULATORS; i++) sums[0] += sums[i];
  for (int lane = 0; lane < BYTES / 4; lane++) sink = sums[0][lane];
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f", end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec));
}
"""


def print_table(seed: int) -> None:
    run = TuningRun("matmul", "tune,budget=60s", seed).ensure(secs=60)
    # OpenBLAS reads its settings on import, and these two make it use slower kernels.
    slowing = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in slowing}
    environment["OPENBLAS_NUM_THREADS"] = str(THREADS)
    sys.stdout.flush()
    subprocess.run([sys.executable, __file__, run.folder], env=environment, check=True)


def _compare(folder: Path) -> None:
    mod = tvm.IRModule({"main": make_kernel(SPECS["matmul"])})
    stage, gflop = Stage(mod), estimate_tir_flops(mod) / 1e9
    a, b, out = (array.copy() for array in stage.reference.inputs.values())

    def blas() -> float:
        start = time.perf_counter()
        np.matmul(a, b, out=out)
        return time.perf_counter() - start

    sides = {"tune(), 60 s": stage.timer(best_schedule(folder)).sample, "OpenBLAS": blas}
    header("blas: GFLOP/s", "in turns", "alone")
    for name, secs in in_turns(sides, 16, 0.2, own_threads=True).items():
        time.sleep(1)
        alone = in_turns({name: sides[name]}, 60)[name]
        row(name, f"{gflop / secs:.0f}", f"{gflop / alone:.0f}")
    time.sleep(1)
    row("FMA peak", "", f"{_peak_gflops():.0f}")


def _peak_gflops() -> float:
    """Independent multiply-adds on registers, in one process for each thread."""
    size = vector_unit_of(TARGET).bits // 8
    flags = [f"-DBYTES={size}", f"-DACCUMULATORS={_ACCUMULATORS}", f"-DSTEPS={_STEPS}"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peak")
        command = [
            "cc",
            "-O2",
            "-march=native",
            "-ffp-contract=fast",
            *flags,
            "-xc",
            "-",
            "-o",
            program,
        ]
        subprocess.run(command, input=_PEAK_SOURCE, text=True, check=True)

        def attempt() -> float:
            processes = [
                subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(THREADS)
            ]
            return sum(1 / float(process.communicate()[0]) for process in processes)

        return max(attempt() for _ in range(5)) * 2 * _ACCUMULATORS * _STEPS * size / 4 / 1e9


if __name__ == "__main__":
    _compare(Path(sys.argv[1]))
