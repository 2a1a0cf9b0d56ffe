"""Tuned kernels beside the libraries that people use for them: OpenBLAS and ONNX Runtime."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from timeit import timeit

import numpy as np
import onnx

from benchmarks.common.kept import THREADS
from benchmarks.common.tables import header, row
from benchmarks.kernels.compare import sampler
from benchmarks.kernels.tuning_run import TuningRun
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.measure.limits import peak_flops
from tvm_droplet.measure.turns import in_turns

_SLOWING_OPENBLAS = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
_CHAINED = 16


def blas() -> None:
    run, (m, k, n) = TuningRun("matmul", "tune,budget=60s", 1).ensure(60), (1000, 800, 700)
    rng = np.random.default_rng(0)
    a, b, out = (rng.standard_normal(shape, "float32") for shape in ((m, k), (k, n), (m, n)))
    theirs = partial(timeit, partial(np.matmul, a, b, out=out), number=1)
    header("blas: GFLOP/s", "in turns", "alone")
    for name, times in _timed({"tune(), 60 s": sampler(run), "OpenBLAS": theirs}).items():
        row(name, *(f"{2 * m * k * n / secs / 1e9:.0f}" for secs in times))
    time.sleep(1)
    row("the peak of multiply-adds", "", f"{peak_flops(THREADS) / 1e9:.0f}")


def softmax() -> None:
    """ONNX Runtime runs a chain of them, so that the cost of a call from Python does not count."""
    run = TuningRun("softmax:rows=1536,columns=128", "tune", 1).ensure(20)
    nodes = " ".join(f"x{i + 1} = Softmax(x{i})" for i in range(_CHAINED))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        f"chain (float[1536, 128] x0) => (float[1536, 128] x{_CHAINED}) {{{nodes}}}"
    )
    x = np.random.default_rng(0).standard_normal((1536, 128), "float32")
    call = partial(open_session(model, THREADS).run, None, {"x0": x})
    sides = {
        "tune(), 20 s": sampler(run),
        "ONNX Runtime": lambda: timeit(call, number=1) / _CHAINED,
    }
    header("softmax: µs", "in turns", "alone")
    for name, times in _timed(sides).items():
        row(name, *(f"{secs * 1e6:.1f}" for secs in times))


def _timed(sides: dict[str, Callable[[], float]]) -> dict[str, tuple[float, float]]:
    together = in_turns(sides, 16, 0.2, own_threads=True)
    return {
        name: (secs, in_turns({name: sides[name]}, 1, 1.0, own_threads=True)[name])
        for name, secs in together.items()
    }


def main() -> None:
    figures = {figure.__name__: figure for figure in (blas, softmax)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    options = parser.parse_args()
    # OpenBLAS has read its settings already.
    wanted = {name: value for name, value in os.environ.items() if name not in _SLOWING_OPENBLAS}
    wanted["OPENBLAS_NUM_THREADS"] = str(THREADS)
    if wanted != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.argv], wanted)
    for name in options.figures:
        figures[name]()


if __name__ == "__main__":
    main()
