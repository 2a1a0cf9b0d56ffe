"""The builder and the runner, with real workers and kernels that misbehave."""

import logging
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
from support import (
    SMALL_MATMUL,
    build,
    call,
    doubling,
    drive,
    gather,
    make_context,
    measure,
    wait_until,
)
from tvm import te, topi
from tvm.script import tirx as T

import tvm_droplet
from tvm_droplet import AdaptiveRunner, DropletSearch, TuningError, WarmBuilder
from tvm_droplet.measure import crowding
from tvm_droplet.measure.errors import WorkerError
from tvm_droplet.measure.process import workers
from tvm_droplet.measure.process.workers import WorkerPool


def glutton():
    size = T.int64(1 << 30)
    memory = T.call_extern("handle", "malloc", size)
    return T.call_extern("handle", "memfrob", memory, size)


def slow_to_compile():
    x = te.placeholder((1 << 15,), name="x")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, topi.nn.relu(topi.exp(x) * x)]))
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        schedule.unroll(schedule.get_loops(block)[0])
    return schedule.mod


def candidates(func, target, count):
    context = make_context(func, target, DropletSearch())
    return context, [candidate.sch.mod for candidate in drive(context, count, count)[0]]


def worker_ids(builder):
    return [worker._process.pid for worker in builder._workers]


def test_workers_outlive_the_batch_and_artifacts_are_linked(builder, target):
    first = build(builder, target, [doubling()] * 4)
    ids = worker_ids(builder)
    second = build(builder, target, [doubling()] * 4)
    assert worker_ids(builder) == ids
    paths = [Path(result.artifact_path) for result in [*first, *second]]
    assert len({path.parent for path in paths}) == 8
    assert all(path.read_bytes()[:4] == b"\x7fELF" and path.suffix == ".so" for path in paths)


def test_a_worker_that_has_grown_is_replaced(builder, target, monkeypatch):
    build(builder, target, [doubling()] * 4)
    ids = worker_ids(builder)
    monkeypatch.setattr(workers, "_GROWTH_BYTES", -(1 << 30))
    assert not any(result.error_msg for result in build(builder, target, [doubling()] * 6))
    assert not any(map(psutil.pid_exists, ids))


def linker_that(action, tmp_path):
    """It does `action` in place of its second kernel."""
    script = tmp_path / "cc"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *kernel.o*) mkdir {tmp_path}/first 2>/dev/null ||\n'
        f'  {{ mkdir {tmp_path}/second && {action}; }};; esac\nexec cc "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def test_a_build_that_hangs_is_given_up_alone(builder, target, tmp_path, hanging):
    cc = linker_that(f"touch {tmp_path}/hanging && sleep 600", tmp_path)
    with WarmBuilder(max_workers=1, timeout_sec=300, cc=cc) as strict:
        results = build(strict, target, [doubling()] * 3)
    assert [bool(result.error_msg) for result in results] == [False, True, False]
    assert "timed out after 300 s" in results[1].error_msg


def test_a_build_that_takes_too_much_memory_is_given_up_alone(builder, target):
    with WarmBuilder(max_workers=1, timeout_sec=300, memory_limit=260 << 20) as strict:
        results = build(strict, target, [doubling(), slow_to_compile(), doubling()])
    assert [bool(result.error_msg) for result in results] == [False, True, False]
    assert "out of memory" in results[1].error_msg


def test_a_build_that_crashes_or_raises_costs_one_trial(builder, target, tmp_path, monkeypatch):
    linker = tmp_path / "cc"
    linker.write_text(
        f'#!/bin/sh\ncase "$*" in *kernel.o*) mkdir {tmp_path}/once && kill -SEGV $PPID;; esac\n'
        'exec cc "$@"\n'
    )
    linker.chmod(0o755)
    monkeypatch.setenv("CXX", str(linker))
    unbuildable = doubling(
        lambda: T.call_extern("int32", "f", T.call_intrin("int32", "tirx.tvm_warp_activemask"))
    )
    with WarmBuilder(max_workers=1) as fragile:
        results = build(fragile, target, [doubling(), unbuildable, doubling()])
    assert "SIGSEGV" in results[0].error_msg
    assert "activemask" in results[1].error_msg
    assert results[2].error_msg is None


def test_a_missing_compiler_is_named_at_once(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(TuningError, match="C compiler was not found"):
        WarmBuilder()


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [(call("raise", 11), "SIGSEGV"), (None, "timed out"), (glutton, "out of memory")],
)
def test_a_kernel_that_misbehaves_costs_one_trial(trouble, cause, builder, target, hanging):
    trouble = hanging if cause == "timed out" else trouble
    with AdaptiveRunner(timeout_sec=300, memory_limit=500 << 20) as runner:
        runner.begin_task(make_context(doubling()["main"], target))
        results = measure(builder, runner, target, [doubling(), doubling(trouble), doubling()])
    assert [bool(result.run_secs) for result in results] == [True, False, True]
    assert cause in results[1].error_msg


def test_a_kernel_far_slower_than_the_best_is_given_up(builder, target):
    with AdaptiveRunner(timeout_sec=60) as runner:
        runner.begin_task(make_context(doubling()["main"], target))
        measure(builder, runner, target, [doubling()] * 2)
        slow, fine = measure(builder, runner, target, [doubling(glutton), doubling()])
    assert slow.error_msg.startswith("given up") and fine.error_msg is None


def test_a_wrong_kernel_is_failed_and_reported_however_fast(builder, target, caplog):
    with AdaptiveRunner() as runner:
        runner.begin_task(make_context(doubling()["main"], target))
        slow = doubling(call("usleep", 2000))
        right, wrong = measure(builder, runner, target, [slow, doubling(factor=2.01)])
    assert len(right.run_secs) >= 4
    assert wrong.error_msg.startswith("wrong output") and wrong.run_secs is None
    assert "stored as failed for its wrong output" in caplog.text


def test_the_best_survives_its_artifact_and_a_crash(builder, target):
    with AdaptiveRunner() as runner:
        runner.begin_task(make_context(doubling()["main"], target))
        (best,) = measure(builder, runner, target, [doubling()])
        builder.close()
        mods = [doubling(call("raise", 11)), doubling(call("usleep", 20000))]
        _, loser = measure(builder, runner, target, mods)
    assert len(loser.run_secs) == 1
    assert float(loser.run_secs[0]) > statistics.fmean(map(float, best.run_secs))


def test_repacked_weights_are_checked(builder, target, caplog):
    x, weight = te.placeholder((16, 32), name="x"), te.placeholder((32, 32), name="weight")
    context, mods = candidates(
        te.create_prim_func([x, weight, topi.nn.dense(x, weight)]), target, 4
    )
    mods = [mod for mod in mods if "layout_rewrite_preproc" in mod.script()]
    assert mods
    for mod in mods:
        with AdaptiveRunner() as runner:
            runner.begin_task(context)
            assert measure(builder, runner, target, [mod])[0].error_msg is None
    assert "not checked" not in caplog.text


def test_outside_a_scheduler_it_warns_once_and_keeps_indices_in_range(builder, target, caplog):
    mods = candidates(gather(), target, 1)[1]
    with AdaptiveRunner() as runner:
        results = [measure(builder, runner, target, mods)[0] for _ in range(2)]
    assert [result.error_msg for result in results] == [None, None]
    assert caplog.text.count("outputs are not checked") == 1


def test_supplied_inputs_reach_the_kernel(builder, target):
    x = te.placeholder((4,), "int32", name="divisor")
    context, mods = candidates(
        te.create_prim_func([x, te.compute((4,), lambda i: 99 // x[i])]), target, 1
    )
    for inputs, error in (({}, None), ({"divisor": np.zeros(4, "int32")}, "divided by 0")):
        with AdaptiveRunner(inputs=inputs) as runner:
            runner.begin_task(context)
            message = measure(builder, runner, target, mods)[0].error_msg
        assert error in message if error else message is None


def test_kernels_run_on_the_asked_threads(builder, target, monkeypatch):
    context, mods = candidates(SMALL_MATMUL, target, 4)
    for variable, threads in (("", int(target.attrs["num-cores"])), ("3", 3)):
        monkeypatch.setenv("TVM_NUM_THREADS", variable)
        with AdaptiveRunner() as runner:
            runner.begin_task(context)
            measure(builder, runner, target, mods)
            assert runner._measurer.worker._process.num_threads() == threads


def test_a_runner_that_is_used_again_takes_the_new_targets_threads(builder):
    with AdaptiveRunner() as runner:
        for threads in (1, 3):
            target = tvm_droplet.host_target(threads=threads)
            context, mods = candidates(SMALL_MATMUL, target, 1)
            runner.begin_task(context)
            assert measure(builder, runner, target, mods)[0].error_msg is None
            assert runner.settings.threads == threads


def test_float_kernels_load_no_tensor_intrinsics(builder, target):
    code = (
        "import sys, tempfile, tvm_droplet\n"
        "print(sorted({'scipy', 'onnx', 'matplotlib', 'xgboost'} & set(sys.modules)))\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        f"    tvm_droplet.tune('{SMALL_MATMUL}', trials=2, work_dir=folder)\n"
        "print('tvm.s_tir.tensor_intrin' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "[]",
        "False",
    ]


def test_a_worker_and_the_fork_server_are_replaced_when_killed():
    place = WorkerPool()
    worker = place.worker(dict, memory_limit=None)
    limits = {"timeout": 30, "deadline": float("inf")}
    assert worker.call("setdefault", "a", 1, **limits) == 1
    with pytest.raises(WorkerError, match="KeyError"):
        worker.call("pop", "b", **limits)
    place._server._process.kill()
    place._server._process.wait()
    os.kill(worker._process.pid, 9)
    wait_until(worker.connection.poll)
    assert worker.call("setdefault", "a", 2, **limits) == 2
    place.close()


@pytest.mark.parametrize(("foreign_cores", "warnings"), [(0.1, 0), (1.0, 1)])
def test_a_busy_machine_is_reported_once(foreign_cores, warnings, monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(crowding.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(crowding, "_busy_secs", lambda: now[0] * (1 + foreign_cores))
    watch = crowding.CrowdingWatch()
    with caplog.at_level(logging.WARNING):
        for _ in range(10):
            with watch.watching(os.cpu_count(), lambda: now[0]):
                now[0] += 1
    assert caplog.text.count("other programs") == warnings
