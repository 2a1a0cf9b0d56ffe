"""No schedule is proposed that loses a tensor's former values. No runner checks any here."""

import in_place_kernels as kernels
import numpy as np
import pytest
import tvm
from support import drive, made_up_secs, make_context, matmul
from tvm import topi
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.search.core import strategy as core
from tvm_droplet.search.core.hazards import Hazards
from tvm_droplet.zoo.kernels import make_kernel

STRATEGIES = pytest.mark.parametrize("strategy", [DropletSearch, core.DropletSearch])


def results_of(mod):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 10, list(map(int, p.shape))) for p in mod["main"].params]
    tensors = [tvm.runtime.tensor(array.astype("float32")) for array in arrays]
    tvm.tirx.build(mod, "llvm")(*tensors)
    return tensors[-1].numpy()


def proposed(func, target, strategy, trials, **options):
    batches = drive(make_context(func, target, strategy), trials, **options)
    return [candidate.sch for batch in batches for candidate in batch]


def steps_of(schedule):
    return {inst.kind.name for inst in schedule.trace.insts}


def caching_wins(candidate):
    return [made_up_secs(candidate)[0] / (1 + 99 * ("CacheWrite" in steps_of(candidate.sch)))]


@pytest.mark.parametrize(
    "name",
    ["scaled_sum", "sum_without_a_start", "even_columns", "triangle_of_a_product", "two_products"],
)
def test_a_kernel_is_tuned_with_schedules_that_keep_its_result(name, target):
    func = getattr(kernels, name)
    schedules, right = proposed(func, target, DropletSearch(), 4), results_of(as_workload(func))
    assert len(schedules) == 4
    for schedule in schedules:
        np.testing.assert_array_equal(results_of(schedule.mod), right)


@STRATEGIES
@pytest.mark.parametrize("explorer", ["evolutionary", "replay-func"])
def test_no_phase_follows_the_unsound_records_of_another_strategy(strategy, explorer, target):
    database = ms.database.MemoryDatabase()
    options = {"secs": caching_wins, "database": database}
    stored = proposed(kernels.scaled_sum, target, ms.search_strategy.ReplayTrace(), 8, **options)
    assert any("CacheWrite" in steps_of(schedule) for schedule in stored)
    small = {"population_size": 16, "init_min_unmeasured": 4} if explorer == "evolutionary" else {}
    ours = strategy(explore_trials=12, explorer=ms.SearchStrategy.create(explorer, **small))
    schedules = proposed(kernels.scaled_sum, target, ours, 24, **options)
    assert len(schedules) == 24
    assert not any("CacheWrite" in steps_of(schedule) for schedule in schedules)


def test_a_block_that_starts_afresh_is_still_cached(target):
    schedules = proposed(kernels.two_products, target, DropletSearch(), 8)
    scripts = "".join(schedule.mod.script() for schedule in schedules)
    assert "product_global" in scripts and "C_global" not in scripts


@STRATEGIES
def test_sums_that_read_each_other_keep_their_order(strategy, target):
    for schedule in proposed(kernels.shortest_paths, target, strategy(), 4):
        assert "Reorder" not in steps_of(schedule)
    tiled = tvm.s_tir.Schedule(as_workload(kernels.shortest_paths))
    tiled.reorder(*reversed(tiled.get_loops("D")))
    assert Hazards(as_workload(kernels.shortest_paths)).unsound_steps(tiled.trace)


@pytest.mark.parametrize(
    ("name", "block", "step"),
    [
        ("lower_triangle", "C", lambda schedule, block: schedule.cache_write(block, 0, "global")),
        ("running_total", "total", lambda schedule, b: schedule.cache_write(b, 0, "global")),
        ("interior", "B", lambda schedule, block: schedule.reverse_compute_inline(block)),
        (
            "triangle_of_a_product",
            "C",
            lambda s, b: s.reverse_compute_at(b, s.get_loops("product")[0]),
        ),
    ],
)
def test_what_tvm_accepts_and_gets_wrong_is_unsound(name, block, step):
    schedule = tvm.s_tir.Schedule(mod := as_workload(getattr(kernels, name)))
    step(schedule, schedule.get_sblock(block))
    assert not np.array_equal(results_of(schedule.mod), results_of(mod))
    assert Hazards(mod).unsound_steps(schedule.trace)


def test_ordinary_kernels_lose_no_step():
    x = tvm.te.placeholder((4, 1, 8))
    outputs = topi.argmax(x, 2), topi.sum(x), topi.nn.softmax(x), topi.concatenate([x, x])
    funcs = [matmul(4, 4, 4), make_kernel("conv2d_relu:channels=4,size=8,filters=4")]
    for func in [*funcs, tvm.te.create_prim_func([x, *outputs])]:
        assert not Hazards(as_workload(func)).anywhere
