"""``space="droplet"``: MetaSchedule's design spaces, and on a CPU the plans."""

import contextlib
import importlib
import logging

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target, codegen
from tvm.tirx import PrimFunc

from ..cpu.cpu import Cpu
from ..layers.catalogue import is_layer, layer_of
from ..layers.settings import note_settings
from ..loops.byte_space import BYTES, byte_space
from ..loops.loop_nest import tensor_dtypes
from ..loops.nests.notes import noted
from ..loops.nests.options import options_of
from ..loops.nests.stages import Nest
from ..loops.plans.apply import apply_plan
from ..loops.plans.stages import stages_of
from ..search.core.sketch import REFUSALS
from ..search.plans.sketch import PlanSketch
from ..search.plans.subspace import PlanSubspace
from ..search.strategy import require_tunable

logger = logging.getLogger(__name__)

_PLANS_FOR_OTHER_STRATEGIES, _SPARE_DRAWS = 16, 4


@derived_object
class _FittedPlans(ms.space_generator.PySpaceGenerator):
    """One plan opens all of them to `DropletSearch`. Other strategies see only these."""

    def __init__(self, count: int, nest: Nest | None = None, cpu: Cpu | None = None) -> None:
        self._count, self._nest, self._cpu = count, nest, cpu
        self._mod, self._made = None, list[Schedule]()
        self.sch_rules = self.postprocs = self.mutator_probs = "from-target"  # the union's count

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        require_tunable(context)
        self._cpu = Cpu.of(context.target)

    def generate_design_space(self, mod: tvm.IRModule) -> list[Schedule]:
        if not mod.same_as(self._mod):  # a model's tasks are asked again after each of its steps
            self._mod, self._made = mod, self._fitted(mod) if self._cpu else []
        schedules = [schedule.copy() for schedule in self._made]
        if self._cpu and tensor_dtypes(mod["main"]) & BYTES and not is_layer(mod["main"]):
            with contextlib.suppress(*REFUSALS):  # made anew, since TVM cannot copy this one
                schedules += filter(None, [byte_space(mod, self._cpu)])
        return schedules

    def _fitted(self, mod: tvm.IRModule) -> list[Schedule]:
        cpu = self._cpu
        assert cpu is not None
        if self._count == 1 and (template := layer_of(mod["main"], cpu)):
            return [note_settings(Schedule(mod), template, template.default)]
        if self._nest:
            return [noted(mod, tuple(x.default for x in options_of(self._nest, cpu)), cpu)]
        if not (stages := stages_of(mod)):
            return []
        sketch, subspace = PlanSketch(mod, stages, cpu), PlanSubspace(stages, cpu, False)
        rng, drawn, schedules = np.random.default_rng(0), set(), list[Schedule]()
        for _ in range(self._count + _SPARE_DRAWS):
            if len(schedules) < self._count and (plan := subspace.fitted(rng)) not in drawn:
                drawn.add(plan)
                with contextlib.suppress(*REFUSALS):
                    apply_plan(planned := sketch.named(plan), stages, plan, cpu)
                    schedules.append(planned)
        return schedules

    def clone(self) -> ms.SpaceGenerator:
        return _FittedPlans(self._count, self._nest, self._cpu)


@derived_object
class _StockSpaces(ms.space_generator.PySpaceGenerator):
    """``"post-order-apply"`` with the target's own rules, unless their intrinsics are unsound."""

    def __init__(self, stock: ms.SpaceGenerator | None = None) -> None:
        self._stock = stock
        self.sch_rules = self.postprocs = self.mutator_probs = "from-target"

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        if self._stock is None:
            is_unsound = _has_unsound_intrinsics(context.target)
            rules = ms.ScheduleRule.create("llvm") if is_unsound else "from-target"
            self._stock = ms.space_generator.PostOrderApply(sch_rules=rules)
        self._stock._initialize_with_tune_context(context)  # noqa: SLF001

    def generate_design_space(self, mod: tvm.IRModule) -> list[Schedule]:
        assert self._stock is not None, "MetaSchedule gives it its context first"
        try:
            return self._stock.generate_design_space(mod)
        except REFUSALS as error:  # it costs only its own spaces
            logger.debug("MetaSchedule's rules give no design space: %s", error)
            return []

    def clone(self) -> ms.SpaceGenerator:
        return _StockSpaces(self._stock and self._stock.clone())


def droplet_space() -> ms.SpaceGenerator:
    spaces = [_StockSpaces(), _FittedPlans(_PLANS_FOR_OTHER_STRATEGIES)]
    return ms.space_generator.SpaceGeneratorUnion(spaces)


def space_generator(func: PrimFunc, target: Target, nest: Nest | None) -> ms.SpaceGenerator:
    """The same for `tune()`, without a slow import of tensor intrinsics if none would apply.

    With a `nest`, a CPU gets its plans.
    """
    nest = nest if Cpu.of(target) else None
    if not (is_layer(func) or nest) and _needs_intrinsics(
        func, target, on_cpu=Cpu.of(target) is not None
    ):
        importlib.import_module("tvm.s_tir.tensor_intrin")
        return droplet_space()
    kind = target.kind.name  # its rules use no tensor intrinsics
    parts = {"postprocs": ms.Postproc.create(kind), "mutator_probs": ms.Mutator.create(kind)}
    stock = ms.space_generator.PostOrderApply(sch_rules=ms.ScheduleRule.create(kind), **parts)
    # TVM's rules go by how axes are labelled, and so may break an order that the kernel needs.
    has_stock = not is_layer(func) and (nest is None or nest.is_free)
    spaces = [*[_StockSpaces(stock)] * has_stock, _FittedPlans(1, nest)]
    return ms.space_generator.SpaceGeneratorUnion(spaces, sch_rules=[], **parts)


def _needs_intrinsics(func: PrimFunc, target: Target, *, on_cpu: bool) -> bool:
    dtypes = tensor_dtypes(func)
    has_bytes = bool(dtypes & BYTES)
    if on_cpu:
        return has_bytes and not _has_unsound_intrinsics(target)
    return has_bytes or "float16" in dtypes  # for tensor cores


def _has_unsound_intrinsics(target: Target) -> bool:
    """TVM's dot products for x86 saturate (AVX-512), or fail to build (VNNI)."""
    return target.kind.name == "llvm" and "sse2" in codegen.llvm_get_cpu_features(target)
