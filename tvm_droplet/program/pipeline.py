"""TVM's lowering for CPUs, with two more steps at its end."""

import math
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..loops.late_math import with_late_math

_NAME = "droplet_cpu"
_MOST_BYTES = 4096
_LEFT_ALONE = "disable_lower_builtin"  # TVM's earlier passes would drop this annotation

_Passes = Callable[[], tvm.transform.Pass]


def pipeline_for(target: Target) -> str:
    """For ``tirx.build``."""
    return _NAME if target.kind.name == "llvm" else "default"


def _pipeline() -> tuple[tvm.transform.Pass, _Passes, _Passes]:
    lowering, for_host, for_device = tirx.get_tir_pipeline("default")
    return lowering, lambda: tvm.transform.Sequential([_last_steps, for_host()]), for_device


@tirx.transform.prim_func_pass(opt_level=0, name="droplet.LastSteps")
def _last_steps(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    func = func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, _on_stack)))
    return with_late_math(func)


def _on_stack(allocation: tirx.AllocBuffer) -> tirx.AllocBuffer:
    """Keep all scratch there that could fit the registers, which hold 2 KiB with AVX-512.

    From 1 KiB on, TVM would ask the runtime for it. LLVM cannot tell such memory from any other, so
    in a loop with a prefetch it would store every sum in every step.
    """
    tensor = allocation.buffer
    count = math.prod(getattr(size, "value", math.inf) for size in tensor.shape)
    if not 0 < count * tensor.dtype.itemsize <= _MOST_BYTES:
        return allocation
    annotations = {**allocation.annotations, _LEFT_ALONE: tirx.const(True)}
    return tirx.AllocBuffer(tensor, annotations=annotations)


tirx.register_tir_pipeline(_NAME, _pipeline)
