"""The strategy on real design spaces, with a made-up clock."""

import gc
import math
import random
import weakref

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import digests, drive, made_up_secs, make_context, matmul
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch
from tvm_droplet.search.named_sketch import tiles_of
from tvm_droplet.search.plans.sketch import plan_of
from tvm_droplet.search.space import Point, Space

KERNEL = "matmul:m=64,k=64,n=64"


def watched(**options):
    """A strategy, and the list that its proposals will be added to."""
    strategy, proposals = DropletSearch(**options), []
    strategy.hooks.on_batch = lambda batch: proposals.extend(batch.proposals)
    return strategy, proposals


def phases(proposals):
    return "".join(proposal.phase[0] for proposal in proposals)


def test_explores_for_k_trials_and_then_descends_from_the_best(target):
    strategy, proposals = watched(explore_trials=20, descent_trials=13)
    batches = drive(make_context(KERNEL, target, strategy), 256)
    assert phases(proposals) == "e" * 20 + "d" * 13
    assert [len(batch) for batch in batches] == [8, 8, 4, 8, 5]
    start = min(proposals[:20], key=lambda proposal: made_up_secs(proposal.candidate)).point
    for step in proposals[20:28]:
        assert sum(a != b for a, b in zip(start.values[:-1], step.point.values, strict=False)) <= 2


def test_a_lone_descent_reaches_an_optimum_that_unrolls_far():
    target = tvm.target.Target({"kind": "llvm", "mcpu": "nehalem", "num-cores": 2})

    def secs(candidate):
        return [1e-3 * (1 + sum(abs(math.log2(t[-1] / 16)) for t in tiles_of(candidate.sch.trace)))]

    context = make_context(KERNEL, target, DropletSearch(explore_trials=0, descent_trials=400))
    database = ms.database.MemoryDatabase()
    space = Space(context, context.generate_design_space())
    _, start = space.replay(Point(0, ((2, 2, 1, 16), (2, 4, 1, 8), (4, 16), 32, 3, False)), 1)
    workload = database.commit_workload(context.mod)
    database.commit_tuning_record(ms.database.TuningRecord(start.trace, workload, [2e-3]))
    batches = drive(context, 400, secs=secs, database=database)
    assert min(secs(candidate) for batch in batches for candidate in batch) == [1e-3]


def test_k_as_a_fraction(target):
    strategy, proposals = watched(explore_fraction=0.3)
    drive(make_context(KERNEL, target, strategy), 40)
    assert phases(proposals).startswith("e" * 12 + "d" * 8)


def test_with_n_the_task_ends_at_the_optimum(target):
    strategy, proposals = watched(explore_trials=4, descent_trials=2000, pvalue=0.4)
    drive(make_context(KERNEL, target, strategy), 5000)
    assert len(proposals) < 500
    assert min(made_up_secs(proposal.candidate) for proposal in proposals) == pytest.approx(
        [1.6e-3]
    )


def test_by_default_it_restarts_and_explores_again_in_full_batches(target):
    strategy, proposals = watched()
    batches = drive(make_context(KERNEL, target, strategy), 384, batch=64)
    assert [len(batch) for batch in batches] == [32] * 12
    assert "de" in phases(proposals)
    assert {p.point.sketch for p in proposals if p.phase == "descent"} == {0, 1, 2, 3}
    again = sum(proposal.move == "timed again" for proposal in proposals)
    assert 0 < again < 12 and len(set(digests(batches))) == 384 - again


def test_a_huge_budget_does_not_delay_the_descent(target):
    strategy, proposals = watched()
    context = make_context(KERNEL, target, strategy)
    context.pre_tuning(100_000, 8)
    for _ in range(4):
        candidates = context.generate_measure_candidates()
        results = [ms.runner.RunnerResult(made_up_secs(c), None) for c in candidates]
        context.notify_runner_results(candidates, results)
    assert phases(proposals) == "e" * 24 + "d" * 8


@pytest.mark.parametrize("explorer", ["replay-trace", "evolutionary"])
def test_any_explorer_leads_the_first_phase(explorer, target):
    small = {"population_size": 16, "init_min_unmeasured": 4} if explorer == "evolutionary" else {}
    strategy, proposals = watched(
        explore_trials=12, descent_trials=8, explorer=ms.SearchStrategy.create(explorer, **small)
    )
    model = ms.cost_model.RandomModel()
    batches = drive(make_context(KERNEL, target, strategy), 64, cost_model=model)
    assert phases(proposals) == "e" * 12 + "d" * 8
    assert len(set(digests(batches))) == 20


def test_the_default_explorer_is_evolution_once_there_are_parents(target):
    with ms.Profiler() as profiler:
        drive(make_context(KERNEL, target, DropletSearch(explore_trials=24)), 24)
    assert "EvoSearch/Evolve/Mutation" in profiler.get()


@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 16), st.integers(0, 40), st.none() | st.integers(0, 9))
def test_no_budget_is_overshot(target, budget, batch, k, n):
    strategy = DropletSearch(explore_trials=k, descent_trials=n)
    batches = drive(make_context(KERNEL, target, strategy), budget, batch)
    assert max(map(len, batches)) <= batch
    assert sum(map(len, batches)) == min(budget, math.inf if n is None else max(k, 1) + n)


def test_a_seed_repeats_the_search_and_no_global_generator_is_touched(target):
    def search(seed):
        return digests(drive(make_context(KERNEL, target, DropletSearch(), seed=seed), 48))

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert search(1) == search(1) != search(2)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_nothing_in_the_database_is_measured_again_until_the_space_is_exhausted(target):
    database = ms.database.MemoryDatabase()
    runs = [
        digests(drive(make_context(matmul(2, 2, 1), target, DropletSearch()), n, database=database))
        for n in (5, 5, 10_000, 10_000)
    ]
    everything = [digest for run in runs for digest in run]
    assert len(everything) == len(set(everything)) < 1000
    assert len(runs[1]) == 5 and len(runs[3]) <= 3


def test_a_kernel_without_decisions_ends_after_its_one_schedule(target):
    space = ms.space_generator.ScheduleFn(
        lambda sch: sch.parallel(sch.get_loops(sch.get_sblock("C"))[0]), [], [], {}
    )
    batches = drive(make_context(KERNEL, target, DropletSearch(), space=space), 64)
    assert [len(batch) for batch in batches] == [1]


@pytest.mark.parametrize(("options", "trials"), [({}, 40), ({"descent_trials": 4}, 20)])
def test_a_run_in_which_every_trial_fails_ends(options, trials, target):
    context = make_context(KERNEL, target, DropletSearch(**options))
    assert len(digests(drive(context, 40, secs=lambda _: None))) == trials


def test_a_users_own_space_with_partitioned_tiles_and_a_postprocessor(target):
    def schedule(sch):
        i, j, _ = sch.get_loops(sch.get_sblock("C"))
        sch.split(i, sch.sample_partitioned_tile(i, 4, partition_pos=2, innerpart_factor=4))
        _, inner = sch.split(j, sch.sample_perfect_tile(j, 2, max_innermost_factor=16))
        sch.annotate(inner, "my.option", sch.sample_categorical([1, 2, 3], [0.5, 0.5, 0.0]))

    @derived_object
    class NoUnitTiles(ms.postproc.PyPostproc):
        def _initialize_with_tune_context(self, context):
            pass

        def apply(self, sch):
            return tiles_of(sch.trace)[1][-1] > 1

    space = ms.space_generator.ScheduleFn(schedule, [], [NoUnitTiles()], {})
    strategy, proposals = watched(explore_trials=2, descent_trials=200, pvalue=0.4)
    drive(make_context(KERNEL, target, strategy, space=space), 500)
    for rows, columns, option in (proposal.point.values for proposal in proposals):
        assert math.prod(rows) == math.prod(columns) == 64
        assert rows[2] * rows[3] % 4 == 0 and 1 < columns[-1] <= 16 and option != 2
    assert {p.move.split(":")[0] for p in proposals if p.move} == {
        "tile of i",
        "tile of j",
        "option",
    }


def test_a_finished_strategy_is_freed(target):
    strategy = DropletSearch()
    drive(make_context(KERNEL, target, strategy), 32)
    inner = weakref.ref(strategy._inst)
    del strategy
    gc.collect()
    assert inner() is None


@pytest.mark.parametrize(
    "options",
    [
        {"explore_trials": -1},
        {"explore_trials": 0.5},
        {"explore_fraction": 1.5},
        {"explore_trials": 1, "explore_fraction": 0.5},
        {"descent_trials": True},
        {"pvalue": math.nan},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DropletSearch(**options)


def test_the_descent_steps_from_a_stock_space_to_plans_and_goes_on_among_them(target):
    def secs(candidate):
        return [1e-4] if plan_of(candidate.sch.trace) else made_up_secs(candidate)

    strategy, proposals = watched(explore_trials=8)
    drive(make_context(KERNEL, target, strategy), 24, secs=secs)
    planned = [bool(plan_of(proposal.candidate.sch.trace)) for proposal in proposals]
    assert not any(planned[:8]) and proposals[8].move.endswith("to a plan") and all(planned[16:])


def test_the_descent_stays_in_a_users_own_space(target):
    def schedule(sch):
        i, *_ = sch.get_loops(sch.get_sblock("C"))
        sch.split(i, sch.sample_perfect_tile(i, 3))

    space = ms.space_generator.ScheduleFn(schedule, [], [], {})
    batches = drive(make_context(KERNEL, target, DropletSearch(), space=space), 64)
    assert len(batches) > 2 and all(tiles_of(c.sch.trace) for batch in batches for c in batch)
