"""What is to be tuned: the one value that all steps after reading take."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..compiler.build import as_workload
from ..compiler.chunks import instance_sizes, is_separable
from ..compiler.variants import Lowered
from ..errors import InputError
from ..experience.experience import Experience
from ..frontend.as_written import tunable
from ..frontend.kernel import RangedKernel, read_kernels, symbolic_vars
from ..graph.instances import instance_of
from ..graph.relax_graph import call_counts, constant_positions
from ..graph.relax_graph import kernels as kernels_in
from ..layers.catalogue import is_layer
from ..loops.default import nest_for
from ..loops.loop_nest import is_scheduled, nests_of, untunable_loop
from ..loops.nests.stages import Nest
from ..loops.nests.statements import Unanalysable
from ..loops.plans.stages import stages_of
from ..program.work import flop_of
from ..runtime.dimensions import Sizes, evaluate, format_sizes
from ..runtime.tensors import Arrays, require_known_names
from ..shapes.ranges import ends, tuned_sizes, values_at
from ..shapes.settling import Shapes, Typical
from ..shapes.sizes import vars_of
from ..targets.host import available_memory
from ..verify.inputs import Given, check_given
from ..verify.parameters import parameters_of

logger = logging.getLogger(__name__)

_FLOP_PER_BYTE = 4  # roughly, for what a small size costs
_COPIES = 4  # on the device, pristine, as expected, and in transit to the reference's file


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    mod: tvm.IRModule
    calls: float = 1.0
    weights: frozenset[int] = frozenset()  # the positions of a model's constants
    #: Where it is an instance of a kernel whose sizes vary: that one's name, and its own sizes.
    of_kernel: str | None = None
    sizes: Sizes = field(default_factory=dict)
    #: Whether it is the user's own kernel, and so may get the plans for any loop nest.
    stands_alone: bool = False

    @functools.cached_property
    def nest(self) -> Nest | None:
        return nest_for(self.func) if self.stands_alone and not is_layer(self.func) else None

    @property
    def why_no_plan(self) -> str | None:
        try:
            return None if stages_of(self.mod) or Nest.of(self.func).stages else "it stores nothing"
        except Unanalysable as reason:
            return str(reason)

    @property
    def kernel(self) -> str:
        return self.of_kernel or self.name

    @property
    def func(self) -> PrimFunc:
        return self.mod["main"]

    @property
    def flop(self) -> float:
        if self.nest:
            return self.nest.flop
        return flop_of(self.func) if is_layer(self.func) else float(estimate_tir_flops(self.mod))

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be tuned."""
        if is_scheduled(self.func):
            return "it is already scheduled"
        if any(0 in map(int, tensor.shape) for tensor in self.func.params):
            return "one of its tensors is empty"
        if (
            self.stands_alone
            and not self.nest
            and not any(x.block.iter_vars for x in nests_of(self.func))
        ):
            return self.why_no_plan
        return untunable_loop(self.func) if nests_of(self.func) else "it has no blocks to schedule"


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    tasks: list[Task]
    model: Lowered | None = None  # after the graph passes
    inputs: Given = field(default_factory=dict)  # of kernels; a model has its own
    #: Reads it anew, since the graph passes depend on the target.
    for_target: Callable[[Target], "Workload"] | None = None
    #: A model's other kernels. Each becomes a task if it turns out to matter.
    minor: list[Task] = field(default_factory=list)
    #: Of kernels, where some have ranges: all that a library holds. The tasks are their instances.
    kernels: Mapping[str, RangedKernel] = field(default_factory=dict)
    checked_on: Given = field(default_factory=dict)  # their inputs, which fit no one task
    #: As in `Lowered`.
    experience: Experience | None = None
    #: Of a model: all the user's feeds, and the relative error that its outputs may have.
    examples: Sequence[Arrays] = ()
    tolerance: float | None = None

    def with_model(self, model: Lowered, target: Target) -> "Workload":
        """The same model under other choices."""
        own = of_model(self.name, model, target)
        return replace(self, tasks=own.tasks, model=model, minor=own.minor)

    def promoting(self, matters: Callable[[Task], bool]) -> "Workload":
        new = [task for task in self.minor if not task.obstacle and matters(task)]
        rest = [task for task in self.minor if task not in new]
        return replace(self, tasks=self.tasks + new, minor=rest)


def of_kernels(
    name: str,
    functions: Mapping[str, PrimFunc],
    inputs: Given,
    shapes: Shapes | None = None,
    typical: Typical | None = None,
) -> Workload:
    if not functions:
        raise InputError(f"{name} has no function to tune")
    functions = {task_name: tunable(func) for task_name, func in functions.items()}
    if shapes or typical or any(map(symbolic_vars, functions.values())):
        kernels = read_kernels(functions, shapes or {}, inputs, typical or {})
        if any(kernel.dimensions for kernel in kernels.values()):
            return _of_ranged_kernels(name, kernels, inputs)
        functions = {task_name: kernel.func for task_name, kernel in kernels.items()}
    for task_name, func in functions.items():
        _check_parameters(task_name, func)
    tasks = [
        Task(task_name, as_workload(func), stands_alone=True)
        for task_name, func in functions.items()
    ]
    if all(is_scheduled(task.func) for task in tasks):
        raise InputError(f"{name} is already scheduled: tune the function as it was before")
    check_given([p for task in tasks for p in parameters_of(task.func)], inputs)
    return Workload(name, tasks, inputs=inputs)


def of_model(name: str, model: Lowered, target: Target) -> Workload:
    """The tasks are the kernels worth tuning, in the order in which the model first calls them.

    On a CPU these are at first the convolutions and matmuls, if there are any. Of the kernels
    whose sizes vary, the templates are tuned at a few sizes, and the others not at all.
    """
    counts, weights = call_counts(model.mod), constant_positions(model.mod)
    varying = {n.name_hint: func for n, func in kernels_in(model.mod).items() if vars_of(func)}
    named: dict[str, list[Task]] = {}
    for task in ms.relax_integration.extract_tasks(model.mod, target):
        own = str(task.task_name)
        if own not in varying and not task.mod["main"].attrs.get("tirx.is_scheduled"):
            calls = float(max(task.weight, counts[own]))
            named[own] = [Task(own, task.dispatched[0], calls, weights.get(own, frozenset()))]
    for own, func in varying.items():
        points = tuned_sizes(model.dimensions) if is_layer(func) else []
        instances = [(x, instance_of(func, values_at(model.dimensions, x))) for x in points]
        named[own] = _instances(own, instances, counts[own], weights[own])
    tasks = [task for own in counts for task in named.get(own, ())]
    products = [task for task in tasks if any(nest.factors for nest in nests_of(task.func))]
    first = products if products and target.kind.name == "llvm" else tasks
    minor = [task for task in tasks if task not in first]
    return Workload(name, first, model, minor=minor, experience=model.experience)


def _of_ranged_kernels(name: str, kernels: Mapping[str, RangedKernel], inputs: Given) -> Workload:
    tasks = []
    require_known_names(inputs, [x for kernel in kernels.values() for x in kernel.shapes])
    for own, kernel in kernels.items():
        if is_scheduled(kernel.func):
            raise InputError(f"{own} is already scheduled: tune the function as it was before")
        for sizes in ends(kernel.dimensions):
            if any(evaluate(n, sizes) < 0 for shape in kernel.shapes.values() for n in shape):
                raise InputError(f"at {format_sizes(sizes)}, a tensor of {own} has a negative size")
            _check_parameters(own, kernel.at(sizes))
        parameters = parameters_of(kernel.at({x.name: x.usual for x in kernel.dimensions}))
        shown = {size for x in parameters if not x.is_output for size in kernel.shapes[x.name]}
        if hidden := [x.name for x in kernel.dimensions if x.name not in shown]:
            raise InputError(
                f"no input of {own} shows the size of {hidden[0]!r}, which has a range"
            )
        if not is_separable(kernel) and not all(x.typical for x in kernel.dimensions):
            advice = "tuning helps it only at the sizes that are tuned; name them as typical"
            logger.warning("%s cannot be cut into chunks, so %s", own, advice)
        instances = _instances(own, [(x, kernel.at(x)) for x in instance_sizes(kernel)], 1.0)
        tasks += [replace(task, stands_alone=True) for task in instances]
    return Workload(name, tasks, checked_on=inputs, kernels=kernels)


def _instances(
    name: str,
    instances: Sequence[tuple[Sizes, PrimFunc]],
    calls: float,
    weights: frozenset[int] = frozenset(),
) -> list[Task]:
    """Their calls add up to the kernel's, and give each size an equal share of the time."""
    tasks = [
        Task(
            f"{name} at {format_sizes(sizes)}" if sizes else name,
            *(as_workload(func), 0, weights, name, sizes),
        )
        for sizes, func in instances
    ]
    rates = [1 / (1 + x.flop + _FLOP_PER_BYTE * sum(map(_bytes, x.func.params))) for x in tasks]
    return [replace(x, calls=calls * own / sum(rates)) for x, own in zip(tasks, rates, strict=True)]


def _check_parameters(name: str, func: PrimFunc) -> None:
    for parameter in func.params:
        if not tvm.tirx.is_buffer_var(parameter):
            raise InputError(
                f"argument '{parameter.name}' of {name} is a size or an address, which cannot be "
                "tuned: fix its value with PrimFunc.specialize, or make it a tensor's extent"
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
