"""This machine's GPU, and the compiler for its kernels."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import shutil
from typing import Any

import tvm

from ..errors import InputError

# What every CUDA device allows. MetaSchedule needs them in the target, which has no defaults.
LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
# For a process that forks users of the GPU. Where PyTorch is installed, importing TVM would start
# CUDA, which no child could then use.
FORK_SAFE = {"TVM_FFI_DISABLE_TORCH_C_DLPACK": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_COMPILE_MODE = "TVM_CUDA_COMPILE_MODE"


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


def completed(config: dict[str, Any], *, remote: bool) -> dict[str, Any]:
    """A CUDA target with its limits, and with this GPU's architecture if it names none."""
    if "arch" in config:
        return LIMITS | config
    if remote:
        raise InputError("a remote GPU's target needs its architecture, as in 'cuda -arch=sm_87'")
    if reason := obstacle():
        raise InputError(f"cannot tune for CUDA: {reason}")
    return LIMITS | config | {"arch": local_arch()}


def prepare_to_compile(mod: tvm.IRModule) -> None:
    choose_compiler()
    # Code for this instruction needs an index map that this import registers, in 20 seconds.
    if "mma_store" in mod.script():
        importlib.import_module("tvm.s_tir.tensor_intrin")


def choose_compiler(*, required: bool = True) -> None:
    """TVM takes NVRTC, the quicker one, even where only nvcc is installed."""
    if _COMPILE_MODE in os.environ or not tvm.runtime.enabled("cuda"):
        return  # without a runtime TVM keeps the source, which the device compiles on loading
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        return
    if shutil.which("nvcc"):
        os.environ[_COMPILE_MODE] = "nvcc"
    elif required:
        raise InputError("CUDA kernels need a compiler: pip install cuda-bindings, or install nvcc")
