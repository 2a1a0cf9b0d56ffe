"""Kernels and drivers that several test modules share."""

import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import tvm
import tvm_ffi
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod
from tvm.script import tirx as T

from tvm_droplet.search.named_sketch import tiles_of
from tvm_droplet.targets.target import device_kind
from tvm_droplet.workdir.trial_log import RETIMING, read_trials
from tvm_droplet.zoo.kernels import make_kernel

COMMAND = [sys.executable, "-m", "tvm_droplet"]
SMALL_MATMUL = "matmul:m=32,k=32,n=32"
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def matmul(m, k, n, a="float32", b=None, out=None):
    """With B as n x k, as quantised layers have it."""
    left, right = te.placeholder((m, k), a, name="A"), te.placeholder((n, k), b or a, name="B")
    r, out = te.reduce_axis((0, k), "k"), out or a
    product = te.compute(
        (m, n), lambda i, j: te.sum(left[i, r].astype(out) * right[j, r].astype(out), r), name="C"
    )
    return te.create_prim_func([left, right, product])


def gather(rows=16, columns=8, count=4, dtype="int32"):
    table = te.placeholder((rows, columns), name="table")
    index = te.placeholder((count,), dtype, name="index")
    out = te.compute((count, columns), lambda i, j: table[index[i], j], name="out")
    return te.create_prim_func([table, index, out])


@T.prim_func(s_tir=True)
def update(y: T.Buffer((4,), "float32"), x: T.Buffer((4,), "float32")):
    for i in range(4):
        with T.sblock("update"):
            v = T.axis.spatial(4, i)
            y[v] = y[v] * 2 + x[v]


def doubling(trouble=lambda: 0, factor=2.0):
    """B = 2 A, after a call of a C function."""

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
        T.evaluate(trouble())
        for i in range(64):
            with T.sblock("B"):
                vi = T.axis.spatial(64, i)
                B[vi] = A[vi] * T.float32(factor)

    return tvm.IRModule({"main": main})


def call(name, *arguments):
    return lambda: T.call_extern("int32", name, *arguments)


def build(builder, target, mods):
    return builder.build([ms.builder.BuilderInput(mod, target) for mod in mods])


def measure(builder, runner, target, mods):
    jobs = [
        ms.runner.RunnerInput(
            built.artifact_path, device_kind(target), ArgInfo.from_entry_func(mod)
        )
        for mod, built in zip(mods, build(builder, target, mods), strict=True)
    ]
    return [future.result() for future in runner.run(jobs)]


def make_context(func, target, strategy=None, *, seed=1, space=None, name="main"):
    """As `ms.TuneContext` makes it, without importing every tensor intrinsic."""
    func = make_kernel(func) if isinstance(func, str) else func
    space = space or ms.space_generator.PostOrderApply(
        sch_rules=ms.ScheduleRule.create("llvm"),
        postprocs=ms.Postproc.create("llvm"),
        mutator_probs=ms.Mutator.create("llvm"),
    )
    mod = _normalize_mod(func)
    context = _ffi_api.TuneContext(mod, target, space, strategy, name, 1, seed, lambda *_: None)
    _ffi_api.TuneContextInitialize(context)
    return context


def made_up_secs(candidate):
    """A smooth cost that prefers innermost tiles of 8 and second tiles of 2."""
    if not (tiles := tiles_of(candidate.sch.trace)):
        return [0.1]  # a plan
    off = sum(abs(math.log2(t[-1] / 8)) + 0.3 * abs(math.log2(t[-2] / 2)) for t in tiles)
    return [1e-3 * (1 + off)]


def drive(context, trials, batch=8, secs=made_up_secs, database=None, cost_model=None):
    """MetaSchedule's loop for one task, with `secs` in place of building and timing."""
    database = ms.database.MemoryDatabase() if database is None else database
    workload = database.commit_workload(context.mod)
    context.pre_tuning(trials, batch, database=database, cost_model=cost_model)
    batches = []
    while (candidates := context.generate_measure_candidates()) is not None:
        assert len(candidates) > 0
        timings = [secs(candidate) for candidate in candidates]
        results = [ms.runner.RunnerResult(t, None if t else "failed") for t in timings]
        context.notify_runner_results(candidates, results)
        for candidate, timing in zip(candidates, timings, strict=True):
            record = ms.database.TuningRecord(
                candidate.sch.trace, workload, timing or [1e10], context.target, candidate.args_info
            )
            database.commit_tuning_record(record)
        batches.append(list(candidates))
    context.post_tuning()
    return batches


def digests(batches):
    return [tvm_ffi.structural_hash(c.sch.mod) for batch in batches for c in batch]


def stored_digests(database):
    return digests([[r.as_measure_candidate() for r in database.get_all_tuning_records()]])


def run_kernel(mod, target, *inputs):
    """Call a module whose last parameter is its output."""
    (func,) = mod.functions.values()
    out = tvm.runtime.empty([int(n) for n in func.params[-1].shape], str(func.params[-1].dtype))
    tvm.tirx.build(mod, target)(*map(tvm.runtime.tensor, inputs), out)
    return out.numpy()


def random_inputs(func, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=[int(n) for n in p.shape]).astype("float32") for p in func.params[:-1]]


@derived_object
class NoBuilder(ms.builder.PyBuilder):
    def build(self, build_inputs):
        return [ms.builder.BuilderResult("unbuilt", None) for _ in build_inputs]


@derived_object
class ClockRunner(ms.runner.PyRunner):
    """Gives `secs(job)` as each candidate's time, or fails it if that is text."""

    def __init__(self, secs):
        self.secs = secs

    def run(self, runner_inputs):
        def future(value):
            failed = isinstance(value, str)
            result = ms.runner.RunnerResult(*((None, value) if failed else ([value], None)))
            return ms.runner.RunnerFuture(lambda: True, lambda: result)

        return [future(self.secs(job)) for job in runner_inputs]


def run_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def wait_until(condition, secs=60):
    deadline = time.monotonic() + secs
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def relax_matmul():
    weight = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    builder = tvm.relax.BlockBuilder()
    x = tvm.relax.Var("x", tvm.relax.TensorType((8, 16), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            out = builder.emit_output(tvm.relax.op.matmul(x, tvm.relax.const(weight)))
        builder.emit_func_output(out)
    return builder.get(), weight


def trials_in(folder):
    return [trial for _, trial in read_trials(folder) if trial.phase != RETIMING]


def add_stale_record(database, mod, target):
    """The fastest of all, with a trace that asks for a block which the kernel lacks."""
    other = tvm.s_tir.Schedule(make_kernel("relu"))
    other.get_sblock(other.get(other.get_child_blocks(other.get_sblock("root"))[0]).name_hint)
    workload = database.commit_workload(mod)
    database.commit_tuning_record(ms.database.TuningRecord(other.trace, workload, [1e-9], target))
