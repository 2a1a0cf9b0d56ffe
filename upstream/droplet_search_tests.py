"""Test Meta Schedule DropletSearch"""

import math
import operator

import pytest
import tvm
import tvm.testing
import tvm_ffi
from tvm import te
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload


def _tiles(candidate):
    trace = candidate.sch.trace
    return [list(trace.decisions[i]) for i in trace.insts if i.kind.name == "SamplePerfectTile"]


def _distance(candidate):
    """A made-up time, which is 1 where every innermost tile is 8."""
    return 1 + sum(abs(math.log2(int(tile[-1]) / 8)) for tile in _tiles(candidate))


def _search(max_trials, secs, **options):
    explorer = ms.search_strategy.EvolutionarySearch(population_size=16, init_min_unmeasured=4)
    context = ms.TuneContext(
        te.create_prim_func(te_workload.matmul(32, 32, 32)),
        target={"kind": "llvm", "num-cores": 2},
        space_generator="post-order-apply",
        search_strategy=ms.SearchStrategy.create("droplet", explorer=explorer, **options),
        rand_state=1,
        num_threads=1,
    )
    context.pre_tuning(max_trials, 16, cost_model=ms.cost_model.RandomModel(seed=1))
    measured = []
    while (candidates := context.generate_measure_candidates()) is not None:
        results = [ms.runner.RunnerResult(secs(candidate), None) for candidate in candidates]
        context.notify_runner_results(candidates, results)
        measured.extend(candidates)
    context.post_tuning()
    return measured


def test_meta_schedule_droplet_search_ends_at_the_optimum():
    measured = _search(1000, lambda c: [_distance(c)], explore_trials=2, descent_trials=500)
    assert min(map(_distance, measured[:2])) > min(map(_distance, measured)) == 1
    assert len(measured) < 500


def test_meta_schedule_droplet_search_stays_put_within_noise():
    start, *steps = _search(500, lambda c: [_distance(c), 1e3], explore_trials=1, descent_trials=99)
    changed = {sum(map(operator.ne, _tiles(start), _tiles(step))) for step in steps}
    assert changed == {0, 1}


@pytest.mark.parametrize("secs", [[1.0], [1e10]], ids=["flat", "failing"])
def test_meta_schedule_droplet_search_spends_its_budget_without_repeats(secs):
    measured = _search(101, lambda _: secs)
    assert len({tvm_ffi.structural_hash(c.sch.mod) for c in measured}) == len(measured) == 101


if __name__ == "__main__":
    tvm.testing.main()
