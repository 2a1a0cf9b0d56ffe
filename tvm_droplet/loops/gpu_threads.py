"""The default schedule on a GPU: a thread for each output."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from .inlining import inline_cheap_blocks
from .loop_nest import LoopNest, leaf_blocks, nodes_of, opaque_block

_GPU_THREADS = 128  # in a block: four warps, which every GPU allows


def on_gpu_threads(func: tirx.PrimFunc) -> Schedule:
    """A schedule in which all of the kernel's work is bound to threads."""
    schedule = Schedule(tvm.IRModule({"main": func}), error_render_level="none")
    if not leaf_blocks(schedule):
        return Schedule(tvm.IRModule({"main": _on_one_thread(func)}), error_render_level="none")
    inline_cheap_blocks(schedule)
    for block in leaf_blocks(schedule):
        _one_thread_for_each_output(schedule, block)
    return schedule


def _one_thread_for_each_output(schedule: Schedule, block: SBlockRV) -> None:
    """TVM's ``DefaultGPUSchedule`` does the same, but fails on a kernel of several blocks."""
    loops, nest = schedule.get_loops(block), LoopNest(schedule.get(block))
    if any(schedule.get(loop).thread_binding is not None for loop in loops):
        return
    spatial = [loops[i] for i in nest.spatial] if len(loops) == len(nest.extents) else []
    if spatial:
        schedule.reorder(*spatial, *(x for i, x in enumerate(loops) if i not in nest.spatial))
    outputs = schedule.fuse(*spatial) if spatial else schedule.add_unit_loop([*loops, block][0])
    blocks, threads = schedule.split(outputs, [None, _GPU_THREADS if spatial else 1])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")


def _on_one_thread(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For loops that were written by hand, as a scatter's. Unbound, they would run on the CPU."""

    def serial(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    if any(loop.thread_binding is not None for loop in nodes_of(func.body, tirx.For)):
        return func
    body = tvm_ffi.structural_map(func.body, (tirx.For, serial))
    thread = tirx.IterVar(None, name := tvm.ir.Var("thread", "int32"), 1, "threadIdx.x")
    launch = tirx.For(name, 0, 1, tirx.ForKind.THREAD_BINDING, body, thread)
    return func.with_body(opaque_block("launch", launch))
