"""Where the rest of the speed lies: a dozen kernels beside this machine's limits.

It uses the runs of ``compare.py --figures descent evolution``, and makes those that are missing.
"""

from __future__ import annotations

import argparse
import math

import tvm
from tvm import te
from tvm.s_tir.analysis import estimate_tir_flops

from benchmarks.common.kept import TARGET, THREADS
from benchmarks.common.retiming import Stage
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import by_tune, evolution, timed
from benchmarks.kernels.suite import DEVELOPMENT, KERNELS, SIXTEEN
from benchmarks.kernels.tuning_run import kernel_file
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.measure.limits import peak_flops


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
    runs = [(by_tune(kernel, 1), evolution(kernel, 1)[0]) for kernel in kernels]
    peak = peak_flops(THREADS)
    header("µs", "tune()", "evolution", "at the peak", "a copy of its bytes")
    for kernel, secs in zip(kernels, timed(runs), strict=True):
        mod = as_workload(tvm.ir.load_json(kernel_file(kernel).read_text()))
        size = sum(math.prod(map(int, p.shape)) * p.dtype.itemsize for p in mod["main"].params)
        limits = estimate_tir_flops(mod) / peak, copy_secs(size)
        row(kernel, *(f"{value * 1e6:.0f}" for value in (*secs, *limits)))
    print(f"\nthe peak is {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
