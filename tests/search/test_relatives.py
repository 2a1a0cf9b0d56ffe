"""Tasks with one database learn from each other, and a lucky reading holds nothing up."""

import math

from support import drive, made_up_secs, make_context, matmul
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch
from tvm_droplet.search.named_sketch import tiles_of
from tvm_droplet.search.tracked_descent import TrackedDescent


def first_batch_after_a_relative(target, *, shares_database):
    database = ms.database.MemoryDatabase()
    strategy = DropletSearch(explore_trials=8)
    first = make_context(matmul(64, 64, 64), target, strategy)
    second = make_context(matmul(128, 32, 256), target, DropletSearch(explore_trials=8))
    # As in MetaSchedule's loop, all tasks begin before any has a batch.
    second.pre_tuning(8, 8, database=database if shares_database else None)
    drive(first, 96, database=database)
    return min(made_up_secs(x)[0] for x in second.generate_measure_candidates())


def test_a_task_starts_where_a_relative_has_ended(target):
    together, apart = (first_batch_after_a_relative(target, shares_database=x) for x in (1, 0))
    assert together < 1.4e-3 < apart


def test_a_move_that_has_paid_is_the_first_that_a_relative_tries(target):
    def secs(candidate):
        """Only the second level of the sum's tile matters."""
        tiles = tiles_of(candidate.sch.trace)
        return [1 / (1 + math.log2(tiles[-1][-1]))] if tiles else [9.0]

    def first_step(database, has_relative):
        own = {"explore_trials": 1, "descent_trials": 1, "explorer": "replay-trace"}
        second = make_context(matmul(32, 64, 32), target, DropletSearch(**own), seed=3)
        second.pre_tuning(2, 1, database=database)
        if has_relative:
            first = DropletSearch(**own | {"descent_trials": 120})
            drive(make_context(matmul(16, 64, 16), target, first, seed=3), 121, 60, secs, database)
        times = []
        for _ in range(2):
            candidates = second.generate_measure_candidates()
            times.append(secs(candidates[0])[0])
            second.notify_runner_results(candidates, [ms.runner.RunnerResult(times[-1:], None)])
        return times[0] / times[1]

    gains = [first_step(ms.database.MemoryDatabase(), x) for x in (True, False)]
    assert gains[0] > 1 and gains[1] == 1


def test_a_centre_with_one_lucky_reading_is_timed_again_and_left():
    def true_secs(point):
        return [0.9 if point == 7 else 1.0]

    descent = TrackedDescent(0, [0.7], lambda centre, stride: range(1, 40), 0.05)
    for _ in range(2):
        assert descent.doubt() is None
        assert not descent.tell({point: true_secs(point) for point in descent.ask(8)})
    assert descent.doubt() == 0 and descent.doubt() is None
    assert descent.tell({0: true_secs(0)}) and descent.centre == 7
