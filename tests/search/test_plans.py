"""Plans, on the real TVM: each must compute what the unscheduled kernel does."""

import re
import shutil

import numpy as np
import pytest
import tvm
import tvm_ffi
from onnx.helper import make_node
from random_plans import KERNELS, Planned, of_topi, walk
from support import FORMAT_1, digests, drive, gather, matmul
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

from tvm_droplet import DropletSearch
from tvm_droplet.compiler.build import apply_schedules, as_workload
from tvm_droplet.compiler.lowering import check
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.loops.loop_nest import fits_32_bits, nodes_of
from tvm_droplet.loops.plans.plan import BESIDE, INLINE, Tiling, cut, inner_steps
from tvm_droplet.loops.plans.stages import stages_of
from tvm_droplet.program.finishing import finished
from tvm_droplet.search.plans.sketch import plan_of
from tvm_droplet.tuner.contexts import make_context
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.tuner.workload import Task
from tvm_droplet.zoo.kernels import make_kernel

AVX2 = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 4})


def context_of(kernel, target, strategy=None):
    task = Task("k", as_workload(make_kernel(kernel)))
    return make_context(task, target, strategy or DropletSearch(), 1)


def llvm_code(planned, plan):
    return tvm.tirx.build(finished(planned.replay(plan).mod, AVX2), AVX2).inspect_source("ll")


@pytest.mark.parametrize("name", KERNELS)
def test_starts_and_their_neighbours_compute_the_same_from_a_stock_record(name, target):
    faults, checked = walk(name, target, seed=0, steps=3)
    assert not faults and checked >= 2


def test_sizes_are_cut_so_that_no_part_is_empty():
    assert cut(197, 6, 2) == (2, 17, 6)
    assert cut(5, 8, 4) == (1, 1, 5)
    assert inner_steps([3, 3, 64], 200) == [1, 3, 64]
    assert inner_steps([3, 3, 64], 40) == [1, 1, 32]


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_tiles_that_do_not_divide_keep_their_sums_in_registers(index_type):
    m, k, n = (tvm.tirx.const(size, index_type) for size in (23, 64, 37))
    a, b, r = te.placeholder((m, k)), te.placeholder((k, n)), te.reduce_axis((k - k, k))
    product = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r))
    planned = Planned(te.create_prim_func([a, b, product]), AVX2)
    plan = (Tiling(BESIDE, 1, (4, 16, 1), (1, 1, 1), (0, 1), copies=(INLINE, INLINE)),)
    assert set(re.findall(r"phi <(\d+) x float>", llvm_code(planned, plan))) == {"8", "5"}


def test_weights_are_repacked_into_panels_that_need_not_be_full(target):
    func = make_kernel("dense:m=8,k=32,n=40").with_attr("layout_free_buffers", [1])
    planned = Planned(func, target)
    plan = (Tiling(BESIDE, 1, (4, 16, 1), (2, 1, 1), (0, 1), copies=(INLINE,)),)
    arguments = ms.arg_info.ArgInfo.from_entry_func(planned.replay(plan).mod, remove_preproc=True)
    assert list(arguments[1].shape) == [3, 32, 16]
    assert planned.fault(plan) is None


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("matmul:m=96,k=256,n=96", {"tile", "jobs", "order", "depth", "unroll", "copies"}),
        ("depthwise:channels=8,size=32,stride=1", {"place", "peel"}),
        ("reduce:batch=4,rows=32,columns=256", {"vector"}),
    ],
)
def test_every_coordinate_has_moves_that_replay_as_asked(kernel, expected):
    planned, moved = Planned(make_kernel(kernel), AVX2), set()
    centre = planned.subspace.favourite
    for neighbour in [n for stride in (1, 2) for n in planned.subspace.moves(centre, stride, {})]:
        if schedule := planned.replay(neighbour):
            assert plan_of(schedule.trace) == neighbour
            moved |= {text.split()[0] for text in planned.subspace.describe(centre, neighbour)}
    assert expected <= moved


def test_a_long_sum_with_few_results_is_shared_among_the_cores_and_the_lanes():
    planned = Planned(KERNELS["colour sums"](size=16384), AVX2)
    script = planned.replay(planned.subspace.favourite).mod.script()
    assert "T.parallel(T.int64(4))" in script and "T.vectorized" in script


def test_a_softmax_takes_each_row_through_all_its_blocks():
    planned = Planned(make_kernel("softmax:rows=4096,columns=256"), AVX2)
    assert planned.replay(planned.subspace.favourite).mod.script().count("T.parallel") == 1
    assert "llvm.exp" not in llvm_code(planned, planned.subspace.favourite)


def test_an_operand_that_lies_across_the_lanes_is_copied():
    (tiling,) = Planned(matmul(256, 64, 256), AVX2).subspace.favourite
    assert tiling.copies[tiling.vector] != INLINE


def test_planning_leaves_the_workload_as_it_was():
    planned = Planned(matmul(32, 64, 32), AVX2)
    before = tvm_ffi.structural_hash(planned.mod)
    assert planned.replay(planned.subspace.favourite)
    assert tvm_ffi.structural_hash(planned.mod) == before


@T.prim_func(s_tir=True)
def in_place(A: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("A"):
            vi = T.axis.spatial(64, i)
            A[vi] = A[vi] + A[63 - vi]


@T.prim_func(s_tir=True)
def accumulating(A: T.Buffer((16, 64), "float32"), C: T.Buffer((64,), "float32")):
    for j, k in T.grid(64, 16):
        with T.sblock("C"):
            vj, vk = T.axis.remap("SR", [j, k])
            with T.init():
                C[vj] = C[vj] * T.float32(2)
            C[vj] = C[vj] + A[vk, vj]


def test_a_sum_that_starts_from_its_output_keeps_it(target):
    mod = as_workload(accumulating)
    assert not stages_of(mod)
    a, c = (tvm.runtime.tensor(np.ones(shape, "float32")) for shape in ((16, 64), 64))
    tvm.tirx.build(default_schedule(mod["main"], target).mod, target)(a, c)
    assert (c.numpy() == 18).all()


def in_one_nest():
    schedule = tvm.s_tir.Schedule(make_kernel("dense:m=4,k=8,n=8"))
    schedule.reverse_compute_at("Y", schedule.get_loops("C")[0])
    return schedule.mod


def any_positive():
    return as_workload(of_topi(lambda x: topi.any(topi.greater(x, 0.0), 1), (8, 32)))


@pytest.mark.parametrize("mod", [in_one_nest, lambda: as_workload(in_place), any_positive])
def test_a_kernel_that_is_no_series_of_plain_nests_over_numbers_has_no_plans(mod):
    assert stages_of(as_workload(gather())) and not stages_of(mod())


def tile_secs(candidate):
    """Fastest with 3 rows and the reduction unrolled 4 times, which no start has."""
    if not (plan := plan_of(candidate.sch.trace)):
        return [1.0]
    off = abs(np.log2(plan[0].tile[0] / 3)) + abs(np.log2(plan[0].unroll / 4))
    return [1e-3 * (1 + off)]


def test_the_descent_walks_among_plans_and_resumes_without_repeating_one():
    database, runs = ms.database.MemoryDatabase(), []
    for trials in (24, 56):
        context = context_of("matmul:m=96,k=256,n=96", AVX2, DropletSearch(explore_trials=8))
        runs += drive(context, trials, secs=tile_secs, database=database)
    assert min(map(tile_secs, runs[0])) > [2e-3]
    assert min(tile_secs(candidate) for batch in runs for candidate in batch) == [1e-3]
    assert len(set(digests(runs))) in (78, 79, 80), "a centre that has stalled is timed again"


def test_gains_that_one_batch_finds_apart_are_tried_together():
    planned = Planned(make_kernel("matmul:m=96,k=256,n=96"), AVX2)
    (base,) = planned.subspace.favourite
    first, second = base._replace(unroll=4), base._replace(depth=64)
    both = planned.subspace.combined((base,), (first,), (second,))
    assert both == (base._replace(unroll=4, depth=64),)


def test_stock_evolution_resumes_on_records_of_plans(target):
    database, kernel = ms.database.MemoryDatabase(), "matmul:m=23,k=16,n=37"
    drive(context_of(kernel, target), 8, secs=tile_secs, database=database)
    evolution = ms.search_strategy.EvolutionarySearch(population_size=16, init_min_unmeasured=4)
    model = ms.cost_model.RandomModel()
    assert drive(context_of(kernel, target, evolution), 4, 4, tile_secs, database, model)


def test_a_library_has_zeros_in_the_spare_room_of_its_panels(make_model, target):
    nodes, weights = [make_node("MatMul", ["x", "w"], ["y"])], {"w": np.ones((64, 37))}
    model = make_model(nodes, {"x": ([8, 64], "float64")}, weights, outputs={"y": "float64"})
    workload, database = read_workload(model, target), ms.database.MemoryDatabase()
    (task,) = workload.tasks
    plan = (Tiling(BESIDE, 1, (4, 16, 1), (1, 1, 1), (0, 1), copies=(INLINE,)),)
    trace, key = Planned(task.func, target).replay(plan).trace, database.commit_workload(task.mod)
    database.commit_tuning_record(ms.database.TuningRecord(trace, key, [1.0], target))
    tvm.runtime.tensor(np.ones((3, 64, 16)))  # what a new tensor may find in its memory
    mod, _ = apply_schedules(workload.model.mod, database, target)
    (panels,) = (c.value.numpy() for c in nodes_of(mod["main"], tvm.ir.GenericConst))
    assert panels[:, :, :5].all() and not panels[2, :, 5:].any()
    check(workload.model, database, target)


def wide(value):
    return value.astype("int64")


@pytest.mark.parametrize(
    ("element", "fits"),
    [
        (lambda x, i: x[i] * x[i], True),
        (lambda x, i: (wide(x[i]) * wide(x[i]) >> 31).astype("int32"), False),
        (lambda x, i: (i * i % 7).astype("int32"), False),
        (lambda x, i: i, False),
    ],
    ids=["indices only", "wide product", "squared index", "wide tensor"],
)
def test_only_kernels_that_need_no_64_bits_are_narrowed(element, fits):
    func = of_topi(
        lambda x: te.compute(x.shape, lambda i: element(x, i)), (1 << 17,), dtype="int32"
    )
    assert fits_32_bits(func) == fits


def test_stored_plans_are_read_as_they_were_meant(tmp_path):
    """If this has to fail, the annotation that names a plan needs a new number."""
    shutil.copytree(FORMAT_1.with_name("plans-1"), tmp_path / "run")
    records = ms.database.JSONDatabase(work_dir=str(tmp_path / "run")).get_all_tuning_records()
    planned = [record for record in records if plan_of(record.trace)]
    assert len(planned) >= 6
    for record in planned:
        ours = Planned(record.workload.mod["main"], record.target).replay(plan_of(record.trace))
        assert tvm_ffi.structural_equal(ours.mod, record.as_measure_candidate().sch.mod)
