"""A record takes the default schedule's place only when it has been measured faster."""

import pytest
import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.trial_log import DEFAULT_SCHEDULE, read_trials

KERNEL = "matmul:m=128,k=128,n=128"


def store(folder, task, schedule, target):
    folder.mkdir()
    database = ms.database.JSONDatabase(work_dir=str(folder))
    arguments = ms.arg_info.ArgInfo.from_prim_func(task.func)
    workload = database.commit_workload(task.mod)
    database.commit_tuning_record(
        ms.database.TuningRecord(schedule.trace, workload, [1e-5], target, arguments)
    )


def test_a_slow_record_loses_to_the_default_schedule(target, tmp_path, warm_workers):
    (task,) = read_workload(KERNEL, target).tasks
    scalar = Schedule(task.mod)
    scalar.get_sblock("root")  # TVM ignores a record without any step
    store(tmp_path / "run", task, scalar, target)
    for _ in range(2):
        result = tvm_droplet.tune(KERNEL, work_dir=tmp_path / "run", trials=0)
    best = result.database.query_schedule(task.mod, target, "main")
    tvm.ir.assert_structural_equal(
        best.mod["main"].body, default_schedule(task.func, target).mod["main"].body, True
    )
    assert [trial.move for _, trial in read_trials(tmp_path / "run")] == [DEFAULT_SCHEDULE]
    assert result.gain_over_untuned == pytest.approx(1)


def test_the_summary_of_a_model_gives_the_gain(residual, tmp_path, warm_workers):
    result = tvm_droplet.tune(residual, work_dir=tmp_path, trials=6)
    gains = [task.gain_over_untuned for task in result.tasks if task.secs]
    assert 1 <= min(gains) <= result.gain_over_untuned * 1.0001 <= max(gains) * 1.001
    assert f"gains {result.gain_over_untuned:.2f}x over the untuned library" in repr(result)
    result.export(tmp_path / "model.so")


def test_a_model_that_uses_up_its_time_in_preparing_is_exported(residual_model, tmp_path, caplog):
    result = tvm_droplet.tune(residual_model, work_dir=tmp_path, time_limit=0.01)
    assert result.trials == 0 and "preparing took" in caplog.text
    result.export(tmp_path / "model.so")
