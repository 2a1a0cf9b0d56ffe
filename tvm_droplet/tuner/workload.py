"""What is to be tuned, as MetaSchedule tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import tvm
from tvm.s_tir import SBlock
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod
from tvm.tirx import For, ForKind, IntImm, PrimFunc

from ..compiler.model import Network
from ..errors import InputError
from ..targets.host import available_memory
from ..verify.inputs import Supplied, check_supplied, numpy_dtype
from ..verify.parameters import nodes_of, parameters_of

_COPIES = 4  # on the device, pristine, as expected, and in transit to the reference's file


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    mod: tvm.IRModule
    calls: float = 1.0
    skipped: str | None = None  # why it cannot be tuned

    @property
    def func(self) -> PrimFunc:
        return self.mod["main"]

    @property
    def flop(self) -> float:
        return float(estimate_tir_flops(self.mod))


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    tasks: list[Task]
    network: Network | None = None
    inputs: Supplied = field(default_factory=dict)  # of kernels; a network keeps its own


def kernel_job(name: str, functions: Mapping[str, PrimFunc], inputs: Supplied) -> Job:
    if not functions:
        raise InputError(f"{name} has no function to tune")
    tasks = []
    for task_name, func in functions.items():
        _check_parameters(task_name, func)
        tasks.append(Task(task_name, _normalize_mod(func), skipped=_reason_to_skip(func)))
    if all(_is_scheduled(task.func) for task in tasks):
        raise InputError(f"{name} is already scheduled: tune the function as it was before")
    check_supplied([p for task in tasks for p in parameters_of(task.func)], inputs)
    return Job(name, tasks, inputs=inputs)


def network_job(name: str, network: Network, target: tvm.target.Target) -> Job:
    tasks = []
    for extracted in network.tasks(target):
        mod = extracted.dispatched[0]
        calls = float(extracted.weight)
        tasks.append(Task(str(extracted.task_name), mod, calls, _reason_to_skip(mod["main"])))
    return Job(name, tasks, network)


def _check_parameters(name: str, func: PrimFunc) -> None:
    for parameter in func.params:
        if not tvm.tirx.is_buffer_var(parameter):
            raise InputError(
                f"argument '{parameter.name}' of {name} is a scalar, and only tensors can be "
                "tuned: fix its value with PrimFunc.specialize, or pass it as a tensor"
            )
        for extent in parameter.shape:
            if not isinstance(extent, IntImm):
                raise InputError(
                    f"'{parameter.name}' of {name} has the symbolic size {extent}, and a schedule "
                    "is tuned for one size: fix it with PrimFunc.specialize"
                )
    sizes = {
        f"{p.name} {'x'.join(map(str, p.shape))}": math.prod(p.shape)
        * numpy_dtype(p.dtype).itemsize
        for p in parameters_of(func)
    }
    scratch = sum(
        math.prod(int(getattr(n, "value", 1)) for n in tensor.shape) * tensor.dtype.itemsize
        for block in nodes_of(func.body, SBlock)
        for tensor in block.alloc_buffers
    )
    needed, free = _COPIES * sum(sizes.values()) + scratch, available_memory()
    if needed > free:
        listed = ", ".join(f"{tensor}: {size / 2**30:.1f} GiB" for tensor, size in sizes.items())
        raise InputError(
            f"{name} needs {needed / 2**30:.1f} GiB to be timed and checked ({listed}), "
            f"and {free / 2**30:.1f} GiB are free"
        )


def _is_scheduled(func: PrimFunc) -> bool:
    loops = nodes_of(func.body, For)
    marked = func.attrs.get("tirx.is_scheduled")
    return bool(marked) or any(loop.kind != ForKind.SERIAL for loop in loops)


def _reason_to_skip(func: PrimFunc) -> str | None:
    if _is_scheduled(func):
        return "it is already scheduled"
    if any(0 in parameter.shape for parameter in parameters_of(func)):
        return "one of its tensors is empty"
    if not nodes_of(func.body, SBlock):
        return "it has no blocks to schedule"
    return None
