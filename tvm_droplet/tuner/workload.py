"""What is to be tuned: the one value that all steps after reading take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.target import Target
from tvm.tirx import IntImm, PrimFunc

from ..compiler.build import as_workload
from ..compiler.native.work import flop_of
from ..compiler.relax_graph import call_counts, constant_positions
from ..errors import InputError
from ..frontend.model import Model
from ..schedules.loop_nest import is_scheduled, nests_of, untunable_loop
from ..schedules.templates.catalogue import has_template
from ..targets.host import available_memory
from ..verify.inputs import Given, check_given
from ..verify.parameters import parameters_of

_COPIES = 4  # on the device, pristine, as expected, and in transit to the reference's file


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    mod: tvm.IRModule
    calls: float = 1.0
    weights: frozenset[int] = frozenset()  # the positions of a model's constants

    @property
    def func(self) -> PrimFunc:
        return self.mod["main"]

    @property
    def flop(self) -> float:
        return (
            flop_of(self.func) if has_template(self.func) else float(estimate_tir_flops(self.mod))
        )

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be tuned."""
        if is_scheduled(self.func):
            return "it is already scheduled"
        if any(0 in map(int, tensor.shape) for tensor in self.func.params):
            return "one of its tensors is empty"
        return untunable_loop(self.func) if nests_of(self.func) else "it has no blocks to schedule"


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    tasks: list[Task]
    model: Model | None = None  # after the graph passes
    inputs: Given = field(default_factory=dict)  # of kernels; a model has its own
    #: Reads it anew, since the graph passes depend on the target.
    for_target: Callable[[Target], "Workload"] | None = None
    #: A model's other kernels. Each becomes a task if it turns out to matter.
    minor: list[Task] = field(default_factory=list)

    def with_model(self, model: Model, target: Target) -> "Workload":
        """The same model under other choices."""
        return replace(of_model(self.name, model, target), for_target=self.for_target)

    def promoting(self, matters: Callable[[Task], bool]) -> "Workload":
        new = [task for task in self.minor if not task.obstacle and matters(task)]
        rest = [task for task in self.minor if task not in new]
        return replace(self, tasks=self.tasks + new, minor=rest)


def of_kernels(name: str, functions: Mapping[str, PrimFunc], inputs: Given) -> Workload:
    if not functions:
        raise InputError(f"{name} has no function to tune")
    for task_name, func in functions.items():
        _check_parameters(task_name, func)
    tasks = [Task(task_name, as_workload(func)) for task_name, func in functions.items()]
    if all(is_scheduled(task.func) for task in tasks):
        raise InputError(f"{name} is already scheduled: tune the function as it was before")
    check_given([p for task in tasks for p in parameters_of(task.func)], inputs)
    return Workload(name, tasks, inputs=inputs)


def of_model(name: str, model: Model, target: Target) -> Workload:
    """The tasks are the kernels worth tuning, in the order in which the model first calls them.

    On a CPU these are at first the convolutions and matmuls, if there are any.
    """
    counts, weights = call_counts(model.mod), constant_positions(model.mod)
    order = list(counts)
    tasks = [
        Task(
            str(task.task_name),
            task.dispatched[0],
            float(max(task.weight, counts[task.task_name])),
            weights.get(task.task_name, frozenset()),
        )
        for task in ms.relax_integration.extract_tasks(model.mod, target)
        if task.task_name in counts and not task.mod["main"].attrs.get("tirx.is_scheduled")
    ]
    tasks.sort(key=lambda task: order.index(task.name))
    products = [task for task in tasks if any(nest.factors for nest in nests_of(task.func))]
    first = products if products and target.kind.name == "llvm" else tasks
    return Workload(name, first, model, minor=[task for task in tasks if task not in first])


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
    scratch = [tensor for nest in nests_of(func) for tensor in nest.block.alloc_buffers]
    needed = _COPIES * sum(map(_bytes, func.params)) + sum(map(_bytes, scratch))
    if needed > (free := available_memory()):
        listed = ", ".join(
            f"{p.name} {'x'.join(map(str, p.shape))}: {_bytes(p) / 2**30:.1f} GiB"
            for p in func.params
        )
        raise InputError(
            f"{name} needs {needed / 2**30:.1f} GiB to be timed and checked ({listed}), "
            f"and {free / 2**30:.1f} GiB are free"
        )


def _bytes(tensor: tvm.tirx.Var) -> int:
    return math.prod(int(getattr(n, "value", 1)) for n in tensor.shape) * tensor.dtype.itemsize
