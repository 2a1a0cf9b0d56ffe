"""A record takes the default schedule's place only when it has been measured faster."""

from pathlib import Path

import pytest
import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.measure.local import WorkerStopwatch
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.trial_log import DEFAULT_SCHEDULE, read_trials
from tvm_droplet.zoo.kernels import make_kernel

#: By a kernel's rows: the seconds of its stored record, and those of its default schedule.
SECS = {2: (4e-3, 2e-3), 4: (1e-3, 3e-3), 8: (2e-3, 2.5e-3)}


@pytest.fixture
def made_up_clock(monkeypatch):
    """These kernels are so small that only their stored records start threads."""

    def secs(_stopwatch, kernel, _limit=None):
        of_record, of_default = SECS[kernel.tensors[0].shape[0]]
        is_record = b"__TVMBackendParallelLaunch" in Path(kernel.path).read_bytes()
        return of_record if is_record else of_default

    monkeypatch.setattr(WorkerStopwatch, "probe", secs)
    monkeypatch.setattr(WorkerStopwatch, "sample", secs)


def store_parallel_record(database, task, target):
    schedule = Schedule(task.mod)
    first_block = schedule.get_child_blocks(schedule.get_sblock("root"))[0]
    schedule.parallel(schedule.get_loops(first_block)[0])
    arguments = ms.arg_info.ArgInfo.from_prim_func(task.func)
    secs, _ = SECS[int(arguments[0].shape[0])]
    workload = database.commit_workload(task.mod)
    database.commit_tuning_record(
        ms.database.TuningRecord(schedule.trace, workload, [secs], target, arguments)
    )
    return schedule


def test_the_faster_of_record_and_default_is_kept_and_its_gain_is_reported(
    target, tmp_path, warm_workers, made_up_clock
):
    kernels = {f"rows{rows}": make_kernel(f"matmul:m={rows},k=4,n=4") for rows in SECS}
    workload = read_workload(tvm.IRModule(kernels), target)
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    records = [store_parallel_record(database, task, target) for task in workload.tasks]
    for _ in range(2):
        result = tvm_droplet.tune(workload, work_dir=tmp_path, trials=0)

    winners = [default_schedule(workload.tasks[0].func, target), *records[1:]]
    for task, winner in zip(workload.tasks, winners, strict=True):
        best = result.database.query_schedule(task.mod, target, "main")
        tvm.ir.assert_structural_equal(best.mod["main"].body, winner.mod["main"].body, True)
    assert [trial.move for _, trial in read_trials(tmp_path)] == [DEFAULT_SCHEDULE] * 3, "once each"
    assert [task.gain_over_untuned for task in result.tasks] == pytest.approx([1, 3, 1.25])
    assert result.gain_over_untuned == pytest.approx((2 + 3 + 2.5) / (2 + 1 + 2))
    assert "gains 1.50x over the untuned library" in repr(result)


def test_each_tuned_task_of_a_model_has_met_its_default(residual, tmp_path, warm_workers):
    result = tvm_droplet.tune(residual, work_dir=tmp_path, trials=6)
    tuned = {task.name for task in result.tasks if task.secs}
    met = {trial.task for _, trial in read_trials(tmp_path) if trial.move == DEFAULT_SCHEDULE}
    assert tuned and tuned <= met
    assert f"gains {result.gain_over_untuned:.2f}x over the untuned library" in repr(result)
    result.export(tmp_path / "model.so")


def test_a_model_that_uses_up_its_time_in_preparing_is_exported(residual_model, tmp_path, caplog):
    result = tvm_droplet.tune(residual_model, work_dir=tmp_path, time_limit=0.01)
    assert result.trials == 0 and "preparing took" in caplog.text
    result.export(tmp_path / "model.so")
