"""The design spaces that `tune()` searches: MetaSchedule's, and on a CPU some more."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import SBlockRV
from tvm.target import Target, codegen
from tvm.tirx import PrimFunc

from .loop_nest import tensor_dtypes
from .packing import pack_operand
from .padding import pad_product
from .registers import vector_unit_of
from .row_reductions import row_by_row


@derived_object
class _Alternative(ms.schedule_rule.PyScheduleRule):
    """A rule that offers what `change` makes of a block, beside the block as it is."""

    def __init__(self, change: Callable[[Schedule, SBlockRV], bool]) -> None:
        self._change = change

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Schedule, block: SBlockRV) -> list[Schedule]:
        changed = sch.copy()
        try:
            return [sch, changed] if self._change(changed, block) else [sch]
        except RuntimeError:  # whatever TVM refuses, the other spaces remain
            return [sch]

    def clone(self) -> Any:
        return _Alternative(self._change)


def space_generator(func: PrimFunc, target: Target) -> ms.SpaceGenerator:
    unit = vector_unit_of(target)
    if _needs_intrinsics(func, target, on_cpu=unit is not None):
        importlib.import_module("tvm.s_tir.tensor_intrin")
        return ms.space_generator.PostOrderApply()
    kind = target.kind.name  # its rules use no tensor intrinsics
    rules = list(ms.ScheduleRule.create(kind))
    parts = {"postprocs": ms.Postproc.create(kind), "mutator_probs": ms.Mutator.create(kind)}
    if unit is None:
        return ms.space_generator.PostOrderApply(sch_rules=rules, **parts)
    after_inlining = [isinstance(r, ms.schedule_rule.AutoInline) for r in rules].index(True) + 1
    added = _Alternative(partial(pad_product, unit=unit)), _Alternative(pack_operand)
    rules[after_inlining:after_inlining] = added
    generators = [
        ms.space_generator.PostOrderApply(sch_rules=rules, **parts),
        ms.space_generator.ScheduleFn(partial(row_by_row, unit=unit), sch_rules=[], **parts),
    ]
    return ms.space_generator.SpaceGeneratorUnion(generators, sch_rules=[], **parts)


def _needs_intrinsics(func: PrimFunc, target: Target, *, on_cpu: bool) -> bool:
    dtypes = tensor_dtypes(func)
    has_bytes = bool(dtypes & {"int8", "uint8"})
    if on_cpu:
        # TVM's x86 dot-product intrinsics saturate or fail to build; others are for bytes only.
        return has_bytes and "sse2" not in codegen.llvm_get_cpu_features(target)
    return has_bytes or "float16" in dtypes  # for tensor cores
