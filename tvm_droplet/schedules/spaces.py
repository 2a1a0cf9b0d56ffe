"""The design spaces that `tune()` searches: MetaSchedule's, and on a CPU some more."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from tvm.s_tir import meta_schedule as ms
from tvm.target import Target, codegen

from ..search.starts.hardware import vector_unit_of
from ..tuner.workload import Task
from ..verify.parameters import tensor_dtypes
from .packing import PackOperand
from .padding import PadProducts
from .row_reductions import row_by_row


def space_generator(task: Task, target: Target) -> ms.SpaceGenerator:
    unit = vector_unit_of(target)
    if _needs_intrinsics(task, target, on_cpu=unit is not None):
        importlib.import_module("tvm.s_tir.tensor_intrin")
        return ms.space_generator.PostOrderApply()
    if unit is None:
        return stock_spaces(target)
    rules, parts = list(ms.ScheduleRule.create(target.kind.name)), _stock_parts(target)
    after_inlining = [isinstance(r, ms.schedule_rule.AutoInline) for r in rules].index(True) + 1
    rules[after_inlining:after_inlining] = PadProducts(unit.bits), PackOperand()
    rows = partial(row_by_row, vector_bits=unit.bits)
    generators = [
        ms.space_generator.PostOrderApply(sch_rules=rules, **parts),
        ms.space_generator.ScheduleFn(rows, sch_rules=[], **parts),
    ]
    return ms.space_generator.SpaceGeneratorUnion(generators, sch_rules=[], **parts)


def stock_spaces(target: Target) -> ms.SpaceGenerator:
    """Those of the target's kind, which use no tensor intrinsics."""
    rules = ms.ScheduleRule.create(target.kind.name)
    return ms.space_generator.PostOrderApply(sch_rules=rules, **_stock_parts(target))


def _stock_parts(target: Target) -> dict[str, Any]:
    kind = target.kind.name
    return {"postprocs": ms.Postproc.create(kind), "mutator_probs": ms.Mutator.create(kind)}


def _needs_intrinsics(task: Task, target: Target, *, on_cpu: bool) -> bool:
    dtypes = tensor_dtypes(task.func)
    has_bytes = bool(dtypes & {"int8", "uint8"})
    if on_cpu:
        # TVM's x86 dot-product intrinsics saturate or fail to build; others are for bytes only.
        return has_bytes and "sse2" not in codegen.llvm_get_cpu_features(target)
    return has_bytes or "float16" in dtypes  # for tensor cores
