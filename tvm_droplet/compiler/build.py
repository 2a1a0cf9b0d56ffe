"""From a module of kernels, with or without a graph, to machine code."""

import hashlib
import logging
import statistics
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..errors import cause
from ..graph.choices import Choices, Decision, SiteKey
from ..graph.instances import instance_of
from ..graph.relax_graph import calls_of, has_graph, kernel_origins, kernels
from ..graph.tied_weights import share_repacked
from ..layers.catalogue import is_layer
from ..layers.default import default_schedule
from ..layers.settings import note_by_size
from ..loops.default import for_any_size
from ..loops.loop_nest import is_scheduled, nodes_of, opaque_block
from ..program.finishing import ready_kernel
from ..program.stack import pipeline_for
from ..runtime.dimensions import Dimension
from ..shapes.ranges import fitted_sizes, values_at
from ..shapes.sizes import vars_of
from ..targets.target import pass_context
from ..verify.gpu_guards import guarded_on_gpu

logger = logging.getLogger(__name__)

# Alone, records this close are within the noise, so the model's descent may try the runner-up.
_LEADERS, _CLOSE = 2, 1.05


def apply_schedules(
    mod: tvm.IRModule,
    database: ms.Database | None,
    target: Target,
    choices: Choices | None = None,
    dimensions: Sequence[Dimension] = (),
) -> tuple[tvm.IRModule, set[str]]:
    """Schedule every kernel and prepack a model's weights.

    Returns the new module, and the names of the kernels that got the default schedule.
    """
    mod, is_model, untuned = mod.clone(), has_graph(mod), set()
    has_records = False
    origins = kernel_origins(mod) if choices and database is not None else {}
    for name, func in kernels(mod).items():
        if func.attrs.get("tirx.is_scheduled") or (is_scheduled(func) and not is_model):
            continue
        if dimensions and vars_of(func):
            mod[name] = _for_all_sizes(name.name_hint, func, database, target, dimensions)
            continue
        record = _chosen_record(func, database, choices, origins.get(name.name_hint, []))
        tuned = None if record is None else _replayed(name.name_hint, func, record, target)
        if tuned is None:
            untuned.add(name.name_hint)
        else:
            mod[name], has_records = tuned, True
    if is_model and has_records:
        before, mod = {name.name_hint for name in kernels(mod)}, _prepack_weights(mod)
        lookups = {
            n.name_hint for n, f in kernels(mod).items() if not f.attrs.get("tirx.is_scheduled")
        }
        untuned |= lookups - before
    for name, func in kernels(mod).items():
        if name.name_hint in untuned:
            mod[name] = _as_scheduled(func, default_schedule(func, target))
    return mod, untuned


def scheduled_kernel(
    name: str, func: tirx.PrimFunc, database: ms.Database | None, target: Target
) -> tirx.PrimFunc:
    """Of fixed sizes, by its best record or else by rule."""
    record = _chosen_record(func, database, None, [])
    tuned = None if record is None else _replayed(name, func, record, target)
    return _as_scheduled(func, default_schedule(func, target)) if tuned is None else tuned


def as_instance(func: tirx.PrimFunc, instance: Schedule, cpu: Cpu) -> tirx.PrimFunc:
    """A model's layer with the settings of a scheduled instance, at any size that it takes."""
    if vars_of(func):
        return note_by_size(func, [instance.mod["main"]], cpu).with_attr("tirx.is_scheduled", True)
    return _as_scheduled(func, instance)


def _for_all_sizes(
    name: str,
    func: tirx.PrimFunc,
    database: ms.Database | None,
    target: Target,
    dimensions: Sequence[Dimension],
) -> tirx.PrimFunc:
    if not is_layer(func):
        return for_any_size(func, target).with_attr("tirx.is_scheduled", True)
    instances = (instance_of(func, values_at(dimensions, x)) for x in fitted_sizes(dimensions))
    scheduled, cpu = (
        [scheduled_kernel(name, x, database, target) for x in instances],
        Cpu.of(target),
    )
    assert cpu is not None
    noted = note_by_size(func, scheduled, cpu)
    return noted.with_attr("tirx.is_scheduled", True)


def compile_module(mod: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    mod = ready_to_build(mod, target)
    with pass_context(target):
        if has_graph(mod):
            return relax.build(mod, target, tir_pipeline=pipeline_for(target)).mod
        return tirx.build(mod, target, pipeline_for(target))


def ready_to_build(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    is_model = has_graph(mod)
    mod = mod.clone() if target.kind.name == "llvm" else guarded_on_gpu(mod)
    for name, func in kernels(mod).items():
        mod[name] = ready_kernel(name.name_hint, func, target, is_of_model=is_model)
    return mod


def as_workload(func: tirx.PrimFunc) -> tvm.IRModule:
    """The form under which MetaSchedule stores a kernel's records."""
    return tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")(func)


def _prepack_weights(mod: tvm.IRModule) -> tvm.IRModule:
    """Split the repacking of weights off the kernels that have it, and do it now."""
    # TVM's pass fails on a kernel without inner blocks, such as a sort, so it sees a blank instead.
    weightless = {n: f for n, f in kernels(mod).items() if not f.attrs.get("layout_free_buffers")}
    blank = opaque_block("root", opaque_block("blank", tirx.Evaluate(0)))
    for name, func in weightless.items():
        mod[name] = func.with_body(blank)
    unsplit = {name.name_hint for name in kernels(mod)}
    mod = relax.transform.SplitLayoutRewritePreproc()(mod)
    for name, func in weightless.items():
        mod[name] = func
    # Of each kernel that it has split, the first half takes nothing but weights.
    repackings = [
        call
        for call in calls_of(mod, "call_tir")
        if call.args[0].name_hint not in unsplit
        and all(isinstance(x, tvm.ir.GenericConst) for x in call.args[1].fields)
    ]
    mod = share_repacked(mod, repackings)
    for name in {call.args[0].name_hint for call in repackings}:
        mod[name] = _clearing_first(mod[name])
    return relax.transform.DeadCodeElimination()(relax.transform.FoldConstant()(mod))


def _clearing_first(repacker: tirx.PrimFunc) -> tirx.PrimFunc:
    """Or the spare room in a last panel would bring this process's memory into the library."""
    steps = []
    for tensor in {store.buffer for store in nodes_of(repacker.body, tirx.BufferStore)}:
        at = [tvm.ir.Var(f"i{axis}", str(size.ty)) for axis, size in enumerate(tensor.shape)]
        step = tirx.BufferStore(tensor, tirx.const(0, str(tensor.dtype)), at)
        for index, size in reversed(list(zip(at, tensor.shape, strict=True))):
            step = tirx.For(index, size - size, size, tirx.ForKind.SERIAL, step)
        steps.append(step)
    return repacker.with_body(opaque_block("root", tirx.SeqStmt([*steps, repacker.body])))


def _chosen_record(
    func: tirx.PrimFunc, database: ms.Database | None, choices: Choices | None, origins: list[str]
) -> ms.database.TuningRecord | None:
    """The best, unless one that is nearly as fast alone has proved faster inside the model."""
    workload = as_workload(func)
    if database is None or not database.has_workload(workload):
        return None
    records = database.get_top_k(database.commit_workload(workload), _LEADERS)
    secs = [statistics.fmean(map(float, record.run_secs)) for record in records]
    close = (r for r, own in zip(records, secs, strict=True) if own <= _CLOSE * secs[0])
    named = {hashlib.sha256(str(record.trace).encode()).hexdigest()[:8]: record for record in close}
    chosen = next(iter(named), "")
    for origin in origins if choices and named else ():
        assert choices is not None
        # With the best in the site's name, the choice lapses when there is a new best.
        digests = f"{tvm_ffi.structural_hash(workload):x}", next(iter(named))
        chosen = choices.choose(SiteKey(Decision.SCHEDULE, digests=digests), list(named), origin)
    return named.get(chosen)


def _replayed(
    name: str, func: tirx.PrimFunc, record: ms.database.TuningRecord, target: Target
) -> tirx.PrimFunc | None:
    workload = as_workload(func)
    # Equal workloads may name their blocks differently, and a trace finds blocks by name.
    recorded = record.workload.mod
    schedule = Schedule(recorded if tvm_ffi.structural_equal(recorded, workload) else workload)
    try:
        with target:
            record.trace.apply_to_schedule(schedule, remove_postproc=False)
    except Exception as error:
        logger.warning("the best record of %s cannot be replayed: %s", name, cause(error))
        return None
    return _as_scheduled(func, schedule)


def _as_scheduled(func: tirx.PrimFunc, schedule: Schedule) -> tirx.PrimFunc:
    tuned = schedule.mod["main"]
    scheduled = tirx.PrimFunc(tuned.params, tuned.body, tuned.ret_type, func.attrs)
    return scheduled.with_attr("tirx.is_scheduled", True)
