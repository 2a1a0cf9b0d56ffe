"""The scheduler in MetaSchedule's real loop, with stock strategies and a made-up clock."""

from collections import Counter

import pytest
from support import ClockRunner, NoBuilder, make_context, matmul
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DynaTune, InputError

SIZES = (8, 16, 32)


def run(target, trials, scheduler=None, secs=lambda job: 1e-3, funcs=None, runner=None):
    """The trials that each task got, by its size."""
    tasks = [
        make_context(func, target, ms.SearchStrategy.create("replay-trace"), name=f"task{i}")
        for i, func in enumerate(funcs or [matmul(n, n, n) for n in SIZES])
    ]
    database = ms.tune_tasks(
        tasks=tasks,
        task_weights=[1.0] * len(tasks),
        work_dir="unused",
        max_trials_global=trials,
        builder=NoBuilder(),
        runner=runner or ClockRunner(secs),
        database="memory",
        cost_model="none",
        measure_callbacks=[ms.measure_callback.AddToDatabase()],
        task_scheduler=scheduler or "dynatune",
    )
    return Counter(int(r.args_info[0].shape[0]) for r in database.get_all_tuning_records())


def test_a_budget_of_one_stock_batch_reaches_every_task(target):
    assert min(run(target, 64)[size] for size in SIZES) >= 21


def test_with_fewer_trials_than_tasks_the_lightest_is_named(target, caplog):
    assert run(target, 2) == {32: 1, 16: 1}
    ours = [record.message for record in caplog.records if record.name.startswith("tvm_droplet")]
    assert ours == ["left untuned: task0"]


def test_a_task_that_fails_or_has_no_design_space_does_not_stop_the_others(target, caplog):
    def secs(job):
        return "it broke" if job.args_info[0].shape[0] == 32 else 1e-3

    funcs = [matmul(4, 0, 4), matmul(8, 8, 8), matmul(32, 32, 32)]
    trials = run(target, 1000, DynaTune(patience=100), secs, funcs)
    assert trials == {8: 192, 32: 64}
    assert "task0 is left untuned" in caplog.text and "left untuned: task2" in caplog.text


def test_the_time_limit_is_overshot_by_one_batch_at_most(target):
    now, scheduler = [0.0], DynaTune(time_limit=100)
    scheduler._clock = lambda: now[0]

    def secs(job):
        now[0] += 1
        return 1e-3

    assert run(target, 10_000, scheduler, secs).total() == 128


def test_the_runner_is_told_each_task(target):
    told, runner = [], ClockRunner(lambda job: 1e-3)
    runner.begin_task = lambda context: told.append(context.task_name)
    run(target, 3, runner=runner)
    assert told == ["task2", "task1", "task0"]


def test_an_unknown_rule_gets_the_nearest_name():
    with pytest.raises(InputError, match="did you mean 'softmax'"):
        DynaTune(selection="sofmax")
