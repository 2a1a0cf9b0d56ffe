"""Describe the machine, and say what it lacks for ``ci/gpu``."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec

_MODULES = """
    tvm tvm_ffi xgboost emcee msgspec tornado
    numpy scipy ml_dtypes onnx onnxruntime jinja2 psutil cloudpickle filelock packaging tqdm
    typing_extensions pytest xdist hypothesis
"""


def _describe() -> None:
    print(sys.executable, sys.version, f"on {len(os.sched_getaffinity(0))} cores")
    for name in ("CUDA_PATH", "LD_LIBRARY_PATH", "PATH"):
        print(f"{name}={os.environ.get(name, '')}")
    for command in (["nvidia-smi"], ["nvcc", "--version"], ["c++", "--version"], ["free", "-g"]):
        if shutil.which(command[0]):
            subprocess.run(command, check=False)


def _missing() -> Iterator[str]:
    yield from (f"Python's {name}" for name in _MODULES.split() if not find_spec(name))
    yield from (program for program in ("g++", "nvcc") if not shutil.which(program))
    for library in ("libcuda.so.1", "libcudart.so.13"):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            yield f"{library} ({error})"


def _run_a_kernel() -> str:
    """With TVM alone, which tells a fault of the machine from one of the tuner."""
    import numpy as np
    import tvm
    from tvm import te

    from tvm_droplet.runtime import cuda

    if obstacle := cuda.obstacle():
        sys.exit(obstacle)
    cuda.choose_compiler()
    x = te.placeholder((64,), name="x")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute((64,), lambda i: x[i] * 2)]))
    schedule.bind(schedule.get_loops(schedule.get_sblock("compute"))[0], "threadIdx.x")
    with tvm.target.Target({"kind": "cuda", "arch": cuda.local_arch()}) as target:
        kernel = tvm.tirx.build(schedule.mod, target)
    values = np.arange(64, dtype="float32")
    kernel(*(tensors := [tvm.runtime.tensor(values, tvm.cuda()) for _ in range(2)]))
    np.testing.assert_array_equal(tensors[1].numpy(), 2 * values)
    compiler = os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc")
    return f"a kernel from {compiler} ran on {tvm.cuda().device_name} ({cuda.local_arch()})"


if __name__ == "__main__":
    _describe()
    if missing := list(_missing()):
        sys.exit(f"this machine lacks {'; '.join(missing)}")
    print(_run_a_kernel())
