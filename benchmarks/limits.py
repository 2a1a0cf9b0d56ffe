"""Where the rest of the speed lies: a dozen kernels beside this machine's limits.

It uses the runs of ``kernels.py --figures release evolution``, and makes those that are missing.
"""

from __future__ import annotations

import argparse
import math

import tvm
from kernels import evolution, release, timed
from retiming import Stage
from runs import TARGET, THREADS, kernel_file
from suite import DEVELOPMENT, KERNELS, SIXTEEN
from tables import header, row
from tvm import te
from tvm.s_tir.analysis import estimate_tir_flops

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
    pairs = [(release(kernel, 1), evolution(kernel, 1)[0]) for kernel in kernels]
    peak = peak_flops(THREADS)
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
