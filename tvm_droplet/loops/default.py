"""A parallel, vectorised schedule for any plain kernel, chosen without measuring."""

import functools
from collections.abc import Sequence

import tvm
from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..shapes.sizes import taking_sizes, vars_of
from .by_rule import block_by_block
from .gpu_threads import on_gpu_threads
from .loop_nest import can_partition, nodes_of
from .plans.apply import apply_plan, quick_schedule
from .plans.cheapest import cheapest_plan
from .plans.cost import StageCost
from .plans.loops import PARTITION
from .plans.options import StageOptions
from .plans.stages import Stage, stages_of
from .tails import with_scalar_tails

# A model is scheduled for its check, for its export, and for each step of its descent.
_REMEMBERED_KERNELS = 256


def plain_schedule(func: tirx.PrimFunc, target: Target) -> Schedule:
    """On a CPU the cheapest plan, or else the rules for what no plan serves."""
    cpu = Cpu.of(target)
    return _on_cpu(func, cpu).copy() if cpu else on_gpu_threads(func)


def for_any_size(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A kernel whose sizes may vary, with its default schedule."""
    scheduled = plain_schedule(taking_sizes(func), target).mod["main"]
    return with_scalar_tails(func.with_body(scheduled.body))


@functools.lru_cache(_REMEMBERED_KERNELS)
def _on_cpu(func: tirx.PrimFunc, cpu: Cpu) -> Schedule:
    return _by_cheapest_plan(func, cpu) or block_by_block(func, cpu)


def _by_cheapest_plan(func: tirx.PrimFunc, cpu: Cpu) -> Schedule | None:
    if vars_of(func):  # a plan's cost is counted from sizes that are known
        return None
    mod = tvm.IRModule({"main": func})
    # Weights are repacked before any kernel gets its default, so they stay as they are.
    if not (stages := stages_of(mod, may_repack=False)):
        return None
    may_be_ragged = can_partition(func, narrowing=True)
    plan = cheapest_plan([StageOptions(StageCost(x, cpu), may_be_ragged) for x in stages])
    if plan is None:
        return None
    schedule = quick_schedule(mod)
    # It may become a record, whose steps stock evolution is to drop as those of any other plan.
    schedule.get_sblock(stages[0].nest.name)
    schedule.enter_postproc()
    try:
        apply_plan(schedule, stages, plan, cpu)
    except (ScheduleError, RuntimeError):  # each primitive checks its own preconditions
        return None
    # TVM fails to partition some loops whose last tile is short. That costs a search one trial,
    # but a default has to compile. A product's tiles are the kind that it handles.
    if _has_short_tiles(schedule.mod["main"]) and not (may_be_ragged and _are_products(stages)):
        return None
    return schedule


def _are_products(stages: Sequence[Stage]) -> bool:
    """Whether there are sums, and all of them are of products."""
    sums = [stage.nest for stage in stages if stage.nest.reduced]
    return bool(sums) and all(nest.factors for nest in sums)


def _has_short_tiles(func: tirx.PrimFunc) -> bool:
    return any(PARTITION in loop.annotations for loop in nodes_of(func.body, tirx.For))
