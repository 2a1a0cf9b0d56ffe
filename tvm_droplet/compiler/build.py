"""From a module of kernels, with or without a graph, to machine code."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..errors import cause
from ..experience.experience import Experience
from ..experience.starts import start_for
from ..graph.instances import instance_of
from ..graph.relax_graph import calls_of, has_graph, kernels
from ..graph.tied_weights import share_repacked
from ..layers.catalogue import is_layer
from ..layers.settings import note_by_size
from ..loops.default import for_any_size
from ..loops.loop_nest import is_scheduled, nodes_of, opaque_block
from ..program.finishing import ready_kernel
from ..program.pipeline import pipeline_for
from ..runtime.dimensions import Dimension
from ..shapes.ranges import fitted_sizes, values_at
from ..shapes.sizes import vars_of
from ..targets.target import pass_context
from ..verify.gpu_guards import guarded_on_gpu

logger = logging.getLogger(__name__)


def apply_schedules(
    mod: tvm.IRModule,
    database: ms.Database | None,
    target: Target,
    experience: Experience | None = None,
    dimensions: Sequence[Dimension] = (),
) -> tuple[tvm.IRModule, set[str]]:
    """Schedule every kernel and prepack a model's weights.

    Returns the new module, and the names of the kernels that have no record.
    """
    mod, is_model, untuned = mod.clone(), has_graph(mod), set()
    has_records = False
    for name, func in kernels(mod).items():
        if func.attrs.get("tirx.is_scheduled") or (is_scheduled(func) and not is_model):
            continue
        if dimensions and vars_of(func):
            best = partial(scheduled_kernel, name.name_hint, database, target, experience)
            mod[name] = _for_all_sizes(func, best, target, dimensions)
            continue
        record = _best_record(func, database)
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
            mod[name] = _untimed(func, target, experience, is_of_model=is_model)
    return mod, untuned


def scheduled_kernel(
    name: str,
    database: ms.Database | None,
    target: Target,
    experience: Experience | None,
    func: tirx.PrimFunc,
) -> tirx.PrimFunc:
    """A layer or a kernel of the user's, of fixed sizes: by its best record, or as it starts."""
    record = _best_record(func, database)
    tuned = None if record is None else _replayed(name, func, record, target)
    return _untimed(func, target, experience, is_of_model=False) if tuned is None else tuned


def as_instance(func: tirx.PrimFunc, instance: Schedule, cpu: Cpu) -> tirx.PrimFunc:
    """A model's layer with the settings of a scheduled instance, at any size that it takes."""
    if vars_of(func):
        return note_by_size(func, [instance.mod["main"]], cpu).with_attr("tirx.is_scheduled", True)
    return _as_scheduled(func, instance)


def _untimed(
    func: tirx.PrimFunc, target: Target, experience: Experience | None, *, is_of_model: bool
) -> tirx.PrimFunc:
    return _as_scheduled(func, start_for(func, target, experience, is_of_model=is_of_model))


def _for_all_sizes(
    func: tirx.PrimFunc,
    scheduled: Callable[[tirx.PrimFunc], tirx.PrimFunc],
    target: Target,
    dimensions: Sequence[Dimension],
) -> tirx.PrimFunc:
    if not is_layer(func):
        return for_any_size(func, target).with_attr("tirx.is_scheduled", True)
    instances = (instance_of(func, values_at(dimensions, x)) for x in fitted_sizes(dimensions))
    cpu = Cpu.of(target)
    assert cpu is not None
    noted = note_by_size(func, list(map(scheduled, instances)), cpu)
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


def _best_record(
    func: tirx.PrimFunc, database: ms.Database | None
) -> ms.database.TuningRecord | None:
    workload = as_workload(func)
    if database is None or not database.has_workload(workload):
        return None
    return next(iter(database.get_top_k(database.commit_workload(workload), 1)), None)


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
