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
from .loop_nest import can_partition, is_scheduled, nodes_of
from .nests.stages import Nest
from .nests.statements import Unanalysable
from .plans.apply import apply_plan, quick_schedule
from .plans.cheapest import cheapest_plan
from .plans.cost import StageCost, cycles_by_stage
from .plans.loops import PARTITION
from .plans.options import StageOptions
from .plans.plan import Plan
from .plans.refit import refitted_plan
from .plans.stages import Stage, stages_of
from .tails import with_scalar_tails

# A model is scheduled for its check, for its export, and for each step of its descent.
_REMEMBERED_KERNELS = 256
_DOUBT = 1.1  # times the cheapest plan's cycles, beyond which another kernel's is not trusted


def plain_schedule(func: tirx.PrimFunc, target: Target) -> Schedule:
    """On a CPU the cheapest plan, or else the rules for what no plan serves."""
    cpu = Cpu.of(target)
    return _on_cpu(func, cpu).copy() if cpu else on_gpu_threads(func)


def nest_for(func: tirx.PrimFunc) -> Nest | None:
    """Its analysis, if it is no series of plain loop nests and has one."""
    if vars_of(func) or is_scheduled(func) or stages_of(tvm.IRModule({"main": func})):
        return None
    try:
        nest = Nest.of(func)
    except Unanalysable:
        return None
    return nest if nest.stages else None


def for_any_size(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A kernel whose sizes may vary, with its default schedule."""
    scheduled = plain_schedule(taking_sizes(func), target).mod["main"]
    return with_scalar_tails(func.with_body(scheduled.body))


@functools.lru_cache(_REMEMBERED_KERNELS)
def _on_cpu(func: tirx.PrimFunc, cpu: Cpu) -> Schedule:
    return _by_cheapest_plan(func, cpu) or block_by_block(func, cpu)


def schedule_like(
    func: tirx.PrimFunc, cpu: Cpu, plan: Plan, *, is_its_own: bool
) -> Schedule | None:
    """By the plan of a tuned kernel: itself, or one like it. `None` if that does not suit it."""
    if not (options := _options_of(func, cpu)) or not (fitted := refitted_plan(options, plan)):
        return None
    has_run = is_its_own and fitted == plan
    if not has_run and (cheapest := cheapest_plan(options)):
        costs = [stage.cost for stage in options]
        if sum(cycles_by_stage(costs, fitted)) > _DOUBT * sum(cycles_by_stage(costs, cheapest)):
            return None
    return _by_plan(func, options, fitted, has_run=has_run)


def _by_cheapest_plan(func: tirx.PrimFunc, cpu: Cpu) -> Schedule | None:
    options = _options_of(func, cpu)
    plan = cheapest_plan(options) if options else None
    return _by_plan(func, options, plan, has_run=False) if plan else None


def _options_of(func: tirx.PrimFunc, cpu: Cpu) -> list[StageOptions]:
    if vars_of(func):  # a plan's cost is counted from sizes that are known
        return []
    # Weights are repacked before any kernel gets its default, so they stay as they are.
    stages = stages_of(tvm.IRModule({"main": func}), may_repack=False)
    may_be_ragged = bool(stages) and can_partition(func, narrowing=True)
    return [StageOptions(StageCost(stage, cpu), may_be_ragged) for stage in stages]


def _by_plan(
    func: tirx.PrimFunc, options: Sequence[StageOptions], plan: Plan, *, has_run: bool
) -> Schedule | None:
    mod, stages, cpu = tvm.IRModule({"main": func}), [x.stage for x in options], options[0].cost.cpu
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
    if has_run or not _has_short_tiles(schedule.mod["main"]):
        return schedule
    return schedule if can_partition(func, narrowing=True) and _are_products(stages) else None


def _are_products(stages: Sequence[Stage]) -> bool:
    """Whether there are sums, and all of them are of products."""
    sums = [stage.nest for stage in stages if stage.nest.reduced]
    return bool(sums) and all(nest.factors for nest in sums)


def _has_short_tiles(func: tirx.PrimFunc) -> bool:
    return any(PARTITION in loop.annotations for loop in nodes_of(func.body, tirx.For))
