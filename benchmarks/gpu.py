"""`tune()` against stock MetaSchedule on this machine's GPU. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import tvm
from retiming import Stage, best_schedule, in_turns
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.analysis import estimate_tir_flops

import tvm_droplet
from tvm_droplet import cuda
from tvm_droplet.target import resolve_target
from tvm_droplet.workloads import make_kernel

KERNELS = ("matmul:m=1024,k=1024,n=1024", "conv2d_relu:channels=128,size=28,filters=128")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=KERNELS)
    parser.add_argument("--trials", type=int, default=256)
    options = parser.parse_args()
    target = resolve_target("cuda", None)
    cuda.choose_compiler()
    print(f"{tvm.cuda().device_name}, {options.trials} trials: GFLOP/s (tuning time)\n")
    print("| kernel | tune() | stock evolutionary |\n|---|---|---|")
    for kernel in options.kernels:
        func = make_kernel(kernel)
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as stock:
            marks = [time.monotonic()]
            tvm_droplet.tune(func, target=target, work_dir=ours, trials=options.trials, seed=1)
            marks.append(time.monotonic())
            with open(Path(stock, "output.log"), "w") as log, contextlib.redirect_stdout(log):
                builder = ms.builder.LocalBuilder(timeout_sec=120)
                ms.tune_tir(func, target, stock, options.trials, builder=builder, seed=1)
            marks.append(time.monotonic())
            stage = Stage(tvm.IRModule({"main": func}), target)
            timers = {folder: stage.timer(best_schedule(Path(folder))) for folder in (ours, stock)}
        secs = in_turns({folder: timer.sample for folder, timer in timers.items()}, 30)
        flop = estimate_tir_flops(tvm.IRModule({"main": func}))
        cells = (
            f"{flop / run_secs / 1e9:.0f} ({end - start:.0f} s)"
            for run_secs, (start, end) in zip(secs.values(), pairwise(marks), strict=True)
        )
        print(f"| {kernel} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
