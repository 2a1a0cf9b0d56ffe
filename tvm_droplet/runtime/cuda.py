"""This machine's GPU, and the compiler for its kernels."""

import functools
import os
import re
import shutil

import tvm

from ..errors import InputError, cause

_COMPILE_MODE = "TVM_CUDA_COMPILE_MODE"
_EMPTY_KERNEL = '#include <cuda_fp16.h>\nextern "C" __global__ void empty() {}\n'


def obstacle(arch: str | None = None) -> str | None:
    """Why kernels for `arch`, such as ``sm_80``, cannot run here."""
    if not tvm.runtime.enabled("cuda"):
        return (
            "TVM has no CUDA runtime here: it was built without CUDA, "
            "or NVIDIA's driver or libcudart is missing"
        )
    if not tvm.cuda().exist:
        return "no CUDA device was found"
    if arch is not None and not runs_on(arch, local_arch()):
        return f"this GPU is {local_arch()}"
    return None


def local_arch() -> str:
    return "sm_" + tvm.cuda().compute_version.replace(".", "")


def runs_on(arch: str, device_arch: str) -> bool:
    """Machine code runs on the later devices of its generation, unless it has a suffix."""
    wanted, present = re.fullmatch(r"sm_(\d+)(\w?)", arch), int(device_arch.removeprefix("sm_"))
    if wanted is None:
        return False
    number, is_exact = int(wanted[1]), bool(wanted[2])
    return number == present if is_exact else present // 10 * 10 <= number <= present


def choose_compiler(*, required: bool = True) -> None:
    """TVM takes NVRTC, the quicker one, even where it is missing or finds no headers."""
    if _COMPILE_MODE in os.environ or not tvm.runtime.enabled("cuda"):
        return  # without a runtime TVM keeps the source, which the device compiles on loading
    if (fault := _nvrtc_fault()) is None:
        return
    if shutil.which("nvcc"):
        os.environ[_COMPILE_MODE] = "nvcc"
    elif required:
        raise InputError(f"CUDA kernels need a compiler: install nvcc, or mend NVRTC ({fault})")


@functools.cache
def _nvrtc_fault() -> str | None:
    """The bindings come without NVRTC itself, and without the headers that kernels include."""
    from tvm.support.nvcc import compile_cuda

    try:
        compile_cuda(_EMPTY_KERNEL, arch="sm_80", compiler="nvrtc")
    except Exception as error:  # TVM and the bindings raise many types
        return cause(error)
    return None
