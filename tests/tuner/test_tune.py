"""`tune()` from end to end, on small kernels."""

import json
import logging
import os
import shutil
import time
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm
from support import (
    FORMAT_1,
    SMALL_MATMUL,
    digests,
    drive,
    gather,
    make_context,
    matmul,
    random_inputs,
    run_kernel,
    stored_digests,
    trials_in,
)
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import tvm_droplet
from tvm_droplet import InputError, TuningError, load
from tvm_droplet.compiler import export
from tvm_droplet.measure.errors import MeasureError
from tvm_droplet.measure.local import WorkerStopwatch
from tvm_droplet.runtime.host import architecture
from tvm_droplet.targets.target import runs_here
from tvm_droplet.tuner import contexts
from tvm_droplet.tuner.workload import of_kernels
from tvm_droplet.workdir.directory import WorkDirectory
from tvm_droplet.zoo.kernels import make_kernel

pytestmark = pytest.mark.usefixtures("warm_workers")


@pytest.fixture
def tune(tmp_path):
    def call(workload, trials=8, **options):
        options = {"work_dir": tmp_path / "run", "progress": False, **options}
        return tvm_droplet.tune(workload, trials=trials, **options)

    return call


@pytest.fixture
def exported(tmp_path):
    def call(result):
        result.export(tmp_path / "library.so")
        return load(tmp_path / "library.so")

    return call


def test_explores_descends_verifies_and_serves_stock_tvm(tune, tmp_path, target, capfd):
    logger = logging.getLogger("tvm.s_tir.meta_schedule")
    settings = logger.level, logger.propagate, list(logger.handlers)
    result = tune(SMALL_MATMUL, 21, progress=True)
    trials = trials_in(tmp_path / "run")
    assert len(trials) == 21 and {t.phase for t in trials} == {"exploration", "descent"}
    for word in ("GFLOP/s", "over the unscheduled", "over the best of exploration", "verified"):
        assert word in str(result)
    out, err = capfd.readouterr()
    assert out == "" and "exploration: " in err and "descent: " in err
    assert "Total trials" in (tmp_path / "run" / "tvm.log").read_text()
    assert (logger.level, logger.propagate, logger.handlers) == settings
    func = make_kernel(SMALL_MATMUL)
    stock = ms.database.JSONDatabase(work_dir=str(tmp_path / "run"))
    a, b = random_inputs(func)
    tuned = ms.tir_integration.compile_tir(stock, func, target).mod
    np.testing.assert_allclose(run_kernel(tuned, target, a, b), a @ b, atol=1e-4)


def test_the_time_limit_ends_a_run(tune, tmp_path, monkeypatch):
    """Every batch takes 100 s of a made-up clock, beside which a busy machine counts for little."""
    real, skipped, store = time.monotonic, [0.0], WorkDirectory.store

    def store_slowly(directory, records, trials):
        store(directory, records, trials)
        skipped[0] += 100

    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    monkeypatch.setattr(WorkDirectory, "store", store_slowly)
    result = tune(SMALL_MATMUL, None, time_limit=280)
    ends = sorted({trial.time for trial in trials_in(tmp_path / "run")})
    assert [end // 100 for end in ends] == [0, 1, 2] and ends[-1] < 280
    assert result.trials > 0 and result.tasks[0].verified


def test_a_trial_that_the_deadline_cuts_off_is_not_stored(tune, tmp_path, monkeypatch, caplog):
    look = WorkerStopwatch.probe

    def look_then_run_out(self, kernel, *_):
        self.settings.deadline = time.monotonic() - 1
        return look(self, kernel)

    monkeypatch.setattr(WorkerStopwatch, "probe", look_then_run_out)
    assert tune(SMALL_MATMUL, 2).trials == 0 and "nothing was measured" in caplog.text
    assert trials_in(tmp_path / "run") == []


@pytest.mark.parametrize("cpu", [None, "skylake-avx512", "cascadelake"])
def test_a_quantised_matmul_is_exact(cpu, tune, exported):
    func = matmul(32, 64, 64, "uint8", "int8", "int32")
    target = cpu and tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 2})
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (32, 64), "uint8"), rng.integers(-128, 128, (64, 64), "int8")
    expected = a.astype("int32") @ b.astype("int32").T
    if target is None or runs_here(target):
        result = tune(func, 12, target=target)
        assert result.failed_trials == 0
        np.testing.assert_array_equal(exported(result)(a, b), expected)
        return
    # Without the instructions: its schedules must build for that CPU, and be exact on this one.
    task = of_kernels("q", {"q": func}, {}).tasks[0]
    context = contexts.make_context(task, target, tvm_droplet.DropletSearch(), 1)
    for candidate in drive(context, 6)[0]:
        assert "tensorize" not in str(candidate.sch.trace)
        tvm.tirx.build(candidate.sch.mod, target)
        np.testing.assert_array_equal(run_kernel(candidate.sch.mod, "llvm", a, b), expected)


def test_a_gather_is_tuned_and_exact(tune, exported):
    result = tune(gather())
    table, index = np.arange(128, dtype="float32").reshape(16, 8), np.array([15, 0, 7, 7], "int32")
    assert result.failed_trials == 0
    np.testing.assert_array_equal(exported(result)(table, index), table[index])


def test_a_bfloat16_matmul_is_tuned_within_its_rounding(tune, exported, tmp_path):
    result = tune(matmul(32, 32, 32, "bfloat16"), 16)
    assert not any("wrong" in (trial.error or "") for trial in trials_in(tmp_path / "run"))
    a, b = np.random.default_rng(0).random((2, 32, 32)).astype(ml_dtypes.bfloat16)
    exact = a.astype("float64") @ b.astype("float64").T
    np.testing.assert_allclose(exported(result)(a, b).astype("float64"), exact, rtol=0.05)


def test_float16_rounding_in_a_log_softmax_is_accepted(tune, exported, tmp_path):
    x = te.placeholder((4, 256), "float16", name="x")
    result = tune(te.create_prim_func([x, topi.nn.log_softmax(x)]), 16)
    assert not any("wrong" in (trial.error or "") for trial in trials_in(tmp_path / "run"))
    values = np.random.default_rng(0).normal(size=(4, 256))
    exact = values - np.log(np.exp(values).sum(1, keepdims=True))
    np.testing.assert_allclose(exported(result)(values.astype("float16")), exact, atol=0.06)


def test_a_runner_that_always_fails_is_an_early_error(tune, tmp_path, monkeypatch):
    def fail(self, kernel, *_):
        raise MeasureError("the board is on fire")

    monkeypatch.setattr(WorkerStopwatch, "probe", fail)
    with pytest.raises(TuningError, match="trials failed; the first: the board is on fire"):
        tune(SMALL_MATMUL, 1000)
    assert len(trials_in(tmp_path / "run")) < 32


def test_a_postprocessor_that_rejects_everything_is_named(tune, monkeypatch, caplog):
    @derived_object
    class Reject(ms.postproc.PyPostproc):
        def _initialize_with_tune_context(self, context):
            pass

        def apply(self, sch):
            return False

    monkeypatch.setattr(ms.Postproc, "create", lambda kind: [Reject()])
    assert tune(SMALL_MATMUL).trials == 0 and "postprocessors rejected all" in caplog.text


def convolutions():
    sizes = {"small": 4, "medium": 8, "large": 16}
    return tvm.IRModule(
        {
            name: make_kernel(f"conv2d:channels={n},size=8,filters={n}").with_attr(
                "global_symbol", name
            )
            for name, n in sizes.items()
        }
    )


def test_every_task_of_a_module_is_tuned_and_exported(tune, exported, target):
    result = tune(convolutions(), 12)
    assert result.trials == 12
    assert all(task.verified and task.trials >= 2 for task in result.tasks)
    assert "of latency" in str(result)
    library = exported(result)
    for name, func in convolutions().functions_items():
        inputs = random_inputs(func)
        expected = run_kernel(tvm.IRModule({name: func}), target, *inputs)
        np.testing.assert_allclose(library[name.name_hint](*inputs), expected, atol=1e-3)


def test_with_too_few_trials_the_untuned_are_named_and_still_exported(tune, exported, caplog):
    result = tune(convolutions(), 2)
    assert "1 of 3 task(s) are left untuned" in caplog.text and "default schedule: small" in str(
        result
    )
    assert set(exported(result)) == {"small", "medium", "large"}


def test_an_empty_reduction_is_left_untuned_and_the_rest_goes_on(tune, caplog):
    result = tune(tvm.IRModule({"empty": matmul(4, 0, 4), "full": matmul(8, 8, 8)}), 4)
    assert [task.trials for task in result.tasks] == [0, 4]
    assert "empty is left untuned" in caplog.text


def onnx_model(nodes, weights=()):
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 16]) for n in "xy")
    graph = onnx.helper.make_graph(nodes, "tiny", [x], [y], list(weights))
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=8
    )


def test_a_model_that_is_one_identity_gives_a_correct_library(tune, exported):
    result = tune(onnx_model([onnx.helper.make_node("Identity", ["x"], ["y"])]))
    x = np.arange(32, dtype="float32").reshape(2, 16)
    np.testing.assert_array_equal(exported(result).run({"x": x})[0], x)


def test_an_onnx_model_is_tuned_and_exported(tune, exported):
    weight = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "w"], ["product"]),
        onnx.helper.make_node("Relu", ["product"], ["y"]),
    ]
    result = tune(onnx_model(nodes, [onnx.numpy_helper.from_array(weight, "w")]))
    assert (result.trials, result.failed_trials) == (8, 0)
    x = np.random.default_rng(1).normal(size=(2, 16)).astype("float32")
    np.testing.assert_allclose(exported(result)(x), np.maximum(x @ weight, 0), atol=1e-4)


def symbolic():
    x = te.placeholder((te.var("N"), 8), name="x")
    return te.create_prim_func([x, topi.nn.relu(x)])


def with_an_address():
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((8,), "float32"), p: T.handle, y: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("y"):
                vi = T.axis.spatial(8, i)
                y[vi] = x[vi]

    return main


def scheduled():
    schedule = tvm.s_tir.Schedule(make_kernel(SMALL_MATMUL))
    schedule.parallel(schedule.get_loops("C")[0])
    return schedule.mod["main"]


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        (symbolic, {}, "dynamic dimensions .N.; give their sizes or ranges"),
        (with_an_address, {}, "argument 'p' of main is a size or an address"),
        (scheduled, {}, "already scheduled"),
        (lambda: "matmul:m=900000,k=900000", {}, r"A 900000x900000: 3017\.5 GiB.*are free"),
        (lambda: "matmull", {}, "did you mean 'matmul'"),
        (lambda: "matmul:q=3", {}, "no size 'q'"),
        (gather, {"inputs": {"index": np.full(4, 16, "int32")}}, "0 to 15 are in range"),
        (lambda: SMALL_MATMUL, {"threads": 100_000}, "far too many"),
        (lambda: 7, {}, "cannot tune a int"),
        (lambda: SMALL_MATMUL, {"inputs": {"a": np.zeros(1)}}, "there is no input 'a'"),
        (lambda: SMALL_MATMUL, {"time_limit": float("nan")}, "time_limit must be"),
        (lambda: SMALL_MATMUL, {"trials": -1}, "trials must be"),
        (lambda: SMALL_MATMUL, {"threads": 0}, "threads must be"),
        (lambda: SMALL_MATMUL, {"target": "opencl"}, "cannot tune for 'opencl"),
        (lambda: SMALL_MATMUL, {"target": "llvm -mtriple=riscv64-linux-gnu"}, "cannot run"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    workload, options, message, tune, tmp_path
):
    with pytest.raises(InputError, match=message):
        tune(workload(), **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("target", "threads"), [("llvm", None), ("llvm -num-cores 1", 1)])
def test_targets_that_stock_tvm_rejects_work(target, threads, tune, tmp_path):
    assert tune(SMALL_MATMUL, 2, target=target).tasks[0].verified
    manifest = json.loads((tmp_path / "run" / "droplet_manifest.json").read_text())
    assert manifest["target"]["mcpu"] == tvm_droplet.host_target().attrs["mcpu"]
    assert manifest["threads"] == (threads or tvm_droplet.host_target().attrs["num-cores"])


def test_three_runs_in_one_directory_measure_nothing_twice(tune, tmp_path, monkeypatch):
    # The default is a plan too. Its record is no trial, but may be the same kernel as one.
    monkeypatch.setattr("tvm_droplet.tuner.closing.take_figures", lambda *_, **__: None)
    x, r = te.placeholder((8, 8), name="x"), te.reduce_axis((0, 8), "r")
    func = te.create_prim_func([x, te.compute((8,), lambda i: te.max(x[i, r], r), name="peak")])
    for _ in range(3):
        result = tune(func, 10)
    searched = [r.as_measure_candidate() for r in result.database.get_all_tuning_records()]
    assert len(set(digests([searched]))) == len(trials_in(tmp_path / "run")) > 10


def test_a_resumed_run_says_what_it_found_and_goes_on_descending(tune, tmp_path, caplog):
    tune(SMALL_MATMUL, 16)
    with caplog.at_level(logging.INFO):
        result = tune(SMALL_MATMUL, 4)
    trials = trials_in(tmp_path / "run")
    assert "resuming in" in caplog.text and result.trials == 4
    assert [trial.phase for trial in trials[16:]] == ["descent"] * 4
    assert trials[16].time > trials[15].time


def test_zero_trials_export_what_is_stored(tune, exported):
    tune(SMALL_MATMUL, 4)
    result = tune(SMALL_MATMUL, 0)
    assert result.trials == 0 and result.tasks[0].verified
    a, b = random_inputs(make_kernel(SMALL_MATMUL))
    np.testing.assert_allclose(exported(result)(a, b), a @ b, atol=1e-4)


def test_the_exported_kernel_has_the_best_schedule(tune, exported, monkeypatch):
    built, compile_module = [], export.compile_module
    monkeypatch.setattr(
        export, "compile_module", lambda *a: built.append(a[0]) or compile_module(*a)
    )
    result = tune(SMALL_MATMUL, 2)
    exported(result)
    best = result.database.get_all_tuning_records()[0].as_measure_candidate().sch.mod["main"]
    (func,) = built[0].functions.values()
    assert func.body.script() == best.body.script()


def test_a_changed_workload_is_not_served_the_old_ones_records(tune):
    tune(matmul(8, 8, 8), 2)
    assert tune(matmul(8, 8, 16), 0).tasks[0].secs is None


def test_a_wrong_record_at_the_top_is_withdrawn(tune, tmp_path, target, exported, caplog):
    func = make_kernel(SMALL_MATMUL)
    database = tune(func, 4).database
    workload = database.get_all_tuning_records()[0].workload
    schedule = tvm.s_tir.Schedule(workload.mod)
    schedule.unsafe_set_dtype(schedule.cache_read("C", 0, "global"), 0, "int8")
    database.commit_tuning_record(
        ms.database.TuningRecord(schedule.trace, workload, [1e-9], target)
    )
    result = tune(func, 0)
    assert "wrong output" in caplog.text
    assert "UnsafeSetDType" in (tmp_path / "run" / "droplet_set_aside.txt").read_text()
    a, b = random_inputs(func)
    np.testing.assert_allclose(exported(result)(a, b), a @ b, atol=1e-4)


def test_refine_descends_for_every_workload_of_a_stock_directory(tmp_path, target):
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    for kernel in (SMALL_MATMUL, "conv2d:channels=4,size=8,filters=4"):
        drive(
            make_context(kernel, target, ms.SearchStrategy.create("replay-trace")),
            4,
            database=database,
        )
    before = (tmp_path / "database_tuning_record.json").read_bytes()
    result = tvm_droplet.refine(tmp_path, trials=40, progress=False)
    trials = trials_in(tmp_path)
    assert len(trials) == 40 and all(task.verified for task in result.tasks)
    for line in (0, 1):
        assert next(trial.phase for trial in trials if trial.workload == line) == "descent"
    assert (tmp_path / "database_tuning_record.json").read_bytes().startswith(before)
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) >= 48


@pytest.mark.parametrize("options", [{"inputs": "x.npz"}, {"inputs": [[1]]}, {"shapes": (1, 3)}])
def test_inputs_and_shapes_need_names(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be a dict"):
        tvm_droplet.tune(SMALL_MATMUL, **options)


def test_without_a_compiler_it_says_so_before_tuning(tune, tmp_path, monkeypatch):
    for compiler, message in (
        ("no-such-cc", "'no-such-cc' was not found"),
        ("false", "cannot link"),
    ):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(TuningError, match=message):
            tune(SMALL_MATMUL)
    assert not (tmp_path / "run").exists()


def test_equal_functions_are_tuned_once_and_both_exported(tune, exported):
    func = matmul(8, 8, 8).without_attr("global_symbol")
    result = tune(tvm.IRModule({"first": func, "second": func.with_body(func.body)}), 6)
    assert len(set(stored_digests(result.database))) == 6
    assert [task.trials for task in result.tasks] == [6, 6]
    a, b = random_inputs(func)
    np.testing.assert_allclose(exported(result)["second"](a, b), a @ b.T, atol=1e-4)


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
def test_a_directory_of_format_1_is_taken_up(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    tasks = tvm_droplet.refine(folder, trials=0, progress=False).tasks
    assert {task.name for task in tasks if task.verified} == {"conv", "product"}
    assert sum(task.trials for task in tvm_droplet.refine(folder, trials=3).tasks) == 15


@pytest.fixture
def failing_linker(tmp_path, monkeypatch):
    """Passes the check before tuning, and then fails as on a full disk. Its path is relative."""
    script = tmp_path / "linker"
    script.write_text('#!/bin/sh\ncase "$*" in *kernel.o*) echo no space >&2; exit 1;; esac\n')
    script.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    return lambda: mock.patch.dict(os.environ, CXX="./linker")


def test_a_best_that_cannot_be_rebuilt_is_an_error_and_stays_stored(tune, failing_linker):
    stored = len(tune(SMALL_MATMUL, 4).database)
    with failing_linker(), pytest.raises(TuningError, match=r"cannot rebuild.*no space"):
        tune(SMALL_MATMUL, 0)
    assert len(tune(SMALL_MATMUL, 0).database) == stored


def test_schedules_are_tried_again_after_a_run_in_which_all_failed(tune, failing_linker):
    with failing_linker(), pytest.raises(TuningError, match="no space"):
        tune("relu:rows=8,columns=8", 50)
    assert tune("relu:rows=8,columns=8", 50).tasks[0].verified
