"""Where the rest of the speed lies: a dozen kernels beside this machine's limits.

It uses the runs of ``kernels.py --figures release evolution``, and makes those that are missing.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
from pathlib import Path

import tvm
from kernels import evolution, release, timed
from retiming import Stage
from runs import TARGET, THREADS, kernel_file
from suite import DEVELOPMENT, KERNELS, SIXTEEN
from tables import header, row
from tvm import te
from tvm.s_tir.analysis import estimate_tir_flops

from tvm_droplet.compiler.build import as_workload
from tvm_droplet.schedules.default import default_schedule
from tvm_droplet.schedules.registers import vector_unit_of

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


def peak_gflops() -> float:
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


def copy_secs(size: int) -> float:
    """Of a kernel that reads half of so many bytes, and writes the other half."""
    source = te.placeholder((math.ceil(size / 8 / 256), 256))
    mod = as_workload(te.create_prim_func([source, te.compute(source.shape, source)]))
    sample = Stage(mod).sampler(default_schedule(mod["main"], TARGET))
    return min(sample() for _ in range(100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dozen = [kernel for kernel in SIXTEEN if kernel in DEVELOPMENT]
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, metavar="NAME", default=dozen)
    kernels = parser.parse_args().kernels
    pairs = [(release(kernel, 1), evolution(kernel, 1)[0]) for kernel in kernels]
    peak = peak_gflops() * 1e9
    header("µs", "the release", "evolution", "tune()", "at the peak", "a copy of its bytes")
    runs = [(old, evolved, ours) for (old, ours), evolved in pairs]
    for kernel, secs in zip(kernels, timed(runs), strict=True):
        mod = as_workload(tvm.ir.load_json(kernel_file(kernel).read_text()))
        size = sum(math.prod(map(int, p.shape)) * p.dtype.itemsize for p in mod["main"].params)
        limits = estimate_tir_flops(mod) / peak, copy_secs(size)
        row(kernel, *(f"{value * 1e6:.0f}" for value in (*secs, *limits)))
    print(f"\nthe peak is {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
