"""Points and schedules, on TVM's real design spaces."""

import re

import numpy as np
import pytest
import tvm
from support import make_context, matmul, random_inputs, run_kernel
from tvm.s_tir import meta_schedule as ms

from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.search.axes import with_changes
from tvm_droplet.search.batch import Batch
from tvm_droplet.search.code_size import unrolled_size
from tvm_droplet.search.history import History
from tvm_droplet.search.space import Point, Space
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.zoo.kernels import make_kernel

AVX2 = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 4})
AVX512 = tvm.target.Target({"kind": "llvm", "mcpu": "skylake-avx512", "num-cores": 4})


def space_of(kernel, target):
    context = make_context(kernel, target)
    return Space(context, context.generate_design_space()), context.mod


@pytest.mark.parametrize("width", [7, 24, 28])
def test_split_vectors_compute_the_same_and_replay_from_a_stock_database(width, target, tmp_path):
    space, mod = space_of(f"matmul:m=8,k=16,n={2 * width}", target)
    for sketch in space.design_sketches:
        point = Point(sketch, ((2, 1, 2, 2), (2, 1, 1, width), (2, 8), 32, 1, False))
        found, schedule = space.replay(point, 1)
        assert found == point
        assert "loop_partition" in str(schedule.trace)
        folder = tmp_path / str(sketch)
        folder.mkdir()
        database = ms.database.JSONDatabase(work_dir=str(folder))
        record = ms.database.TuningRecord(schedule.trace, database.commit_workload(mod), [1.0])
        database.commit_tuning_record(record)
        stored = ms.database.JSONDatabase(work_dir=str(folder)).query_schedule(mod, target, "main")
        assert space.locate(stored.trace) == point
        a, b = random_inputs(mod["main"])
        np.testing.assert_allclose(run_kernel(stored.mod, target, a, b), a @ b, atol=1e-4)


@pytest.mark.parametrize("kind", ["matmul", "dense"])
def test_split_accumulators_stay_in_pieces_across_the_reduction(kind):
    space, _ = space_of(f"{kind}:m=1000,k=800,n=700", AVX512)
    for sketch in space.design_sketches:
        point = Point(sketch, ((2, 50, 1, 10), (1, 35, 1, 20), (16, 50), 32, 1, False))
        code = tvm.tirx.build(space.replay(point, 1)[1].mod, AVX512).inspect_source("ll")
        assert set(re.findall(r"phi <(\d+) x float>", code)) == {"16", "4"}


@pytest.mark.parametrize(("target", "width"), [(AVX2, 7), (AVX512, 14)], ids=["AVX2", "AVX-512"])
def test_an_odd_vector_that_fits_one_register_stays_whole_in_a_deep_reduction(target, width):
    subspace = space_of(f"matmul:m=240,k=256,n={width}", target)[0].subspace(0)
    rng = np.random.default_rng(0)
    starts = [subspace.fitted(rng) for _ in range(50)]
    good = [s for s in starts if s[1][-1] == width and s[2][-1] >= 32 and s[-1]]
    assert len(good) >= 40
    assert np.median([subspace.efficiency(start) for start in good]) > 0.5


def test_the_outer_reduction_keeps_the_accumulators_unless_a_spatial_loop_is_inside_it():
    efficiency = space_of("matmul:m=64,k=256,n=256", AVX2)[0].subspace(0).efficiency

    def with_loops(rows, reduction):
        return efficiency((rows, (16, 1, 1, 16), reduction, 32, 1, False))

    assert with_loops((4, 4, 1, 4), (256, 1)) == with_loops((4, 4, 1, 4), (4, 64))
    assert with_loops((4, 1, 4, 4), (256, 1)) < 0.5 * with_loops((4, 1, 4, 4), (4, 64))


def test_whole_vectors_are_a_point_of_their_own(target):
    space, _ = space_of("matmul:m=8,k=16,n=28", target)
    whole = Point(0, ((2, 1, 2, 2), (1, 1, 1, 28), (2, 8), 32, 1, True))
    found, schedule = space.replay(whole, 1)
    assert found == whole
    assert "loop_partition" not in str(schedule.trace)


def test_every_kind_of_decision_moves_and_replays_as_asked(target):
    space, _ = space_of("conv2d_relu:channels=8,size=12,filters=8", target)
    centre, _ = space.replay(Point(0, space.subspace(0).fitted(np.random.default_rng(0))), 1)
    moved = set()
    for neighbour in space.neighbours(centre, 1):
        replayed = space.replay(neighbour, 1)
        if replayed and replayed[0] == neighbour:
            moved.add(space.describe(centre, neighbour).split()[0].rstrip(":"))
    assert {"tile", "unroll", "location", "parallel", "design"} <= moved


@pytest.mark.parametrize(
    ("config", "bits", "registers"),
    [
        ({"mcpu": "haswell"}, 256, 16),
        ({"mcpu": "skylake-avx512"}, 512, 32),
        ({"mcpu": "cortex-a72", "mtriple": "aarch64-linux-gnu"}, 128, 32),
        ({"mcpu": "a64fx", "mtriple": "aarch64-linux-gnu", "vector-width": 512}, 512, 32),
        ({"mcpu": "neoverse-n2", "mtriple": "aarch64-linux-gnu"}, 128, 32),
    ],
)
def test_fitted_starts_fill_the_targets_vectors_and_registers(config, bits, registers):
    target = resolve_target({"kind": "llvm", **config}, 4, remote=True)
    cpu, lanes = Cpu.of(target), bits // 32
    assert (cpu.bits, cpu.registers) == (bits, registers)
    subspace, rng = (
        space_of("matmul:m=480,k=256,n=480", target)[0].subspace(0),
        np.random.default_rng(0),
    )
    starts = [subspace.fitted(rng) for _ in range(100)]
    fitting = [
        rows[-1] * columns[-1] / lanes
        for rows, columns, *_ in starts
        if columns[-1] % lanes == 0 and 6 <= rows[-1] * columns[-1] / lanes <= registers
    ]
    assert len(fitting) >= 60


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (lambda: "depthwise:channels=8,size=80,stride=2", True),
        (lambda: "stencil:size=71,radius=2", True),
        (lambda: "stencil:size=68,radius=2", False),
        (lambda: matmul(8, 64, 67), False),
    ],
    ids=["strided", "prime", "whole vectors", "transposed"],
)
def test_starts_leave_an_awkward_loop_to_llvm(kernel, expected):
    subspace, rng = space_of(kernel(), AVX2)[0].subspace(0), np.random.default_rng(0)
    columns = subspace.modelled[0].spatial[-1]
    starts = [subspace.fitted(rng) for _ in range(60)]
    loops = [start for start in starts if start[columns][-2:] == (subspace.extents[columns], 1)]
    outermost = {columns: (subspace.extents[columns], 1, 1, 1)}
    efficiency = subspace.efficiency
    gains = [efficiency(start) / efficiency(with_changes(start, outermost)) for start in loops]
    vectorised = sum(gain > 2 for gain in gains)
    assert vectorised >= 15 if expected else vectorised == 0


@pytest.mark.parametrize(
    ("limit", "width", "size"),
    [(0, 16, 2), (16, 16, 4 * 2), (512, 16, 32 * 4 * 2), (16, 24, 4 * 3 * 3)],
)
def test_the_unrolled_size_counts_the_stores_that_tvm_writes_out(limit, width, size):
    schedule = tvm.s_tir.Schedule(make_kernel(f"matmul:m=8,k=32,n={width}"))
    i, j, k = schedule.get_loops(schedule.get_sblock("C"))
    outer, rows = schedule.split(i, [2, 4])
    schedule.reorder(outer, k, rows, j)
    schedule.parallel(outer)
    schedule.vectorize(j)
    schedule.annotate(outer, "pragma_auto_unroll_max_step", limit)
    assert unrolled_size(schedule.mod, 8) == size


def test_what_would_take_seconds_to_compile_is_not_offered():
    space, _ = space_of("matmul:m=64,k=256,n=256", AVX2)

    def unrolled(width, choice=3):
        return Point(0, ((2, 1, 8, 4), (256 // width, 1, 1, width), (4, 64), 32, choice, False))

    def is_taken(point, centre=None):
        return Batch(1, space, History(space, []), np.random.default_rng(0)).offer(point, centre)

    small, medium, large, huge = unrolled(16, 1), unrolled(16), unrolled(32), unrolled(64)
    assert is_taken(small) and not is_taken(medium)
    assert is_taken(medium, small) and not is_taken(large, medium)
    assert is_taken(large, huge)


def test_an_operand_that_is_strided_along_the_vector_lowers_the_promise():
    plain, strided = (
        space_of(f"depthwise:channels=16,size={32 * stride},window=3,stride={stride}", AVX2)[0]
        for stride in (1, 2)
    )
    assert strided.subspace(0).best_efficiency() < 0.7 * plain.subspace(0).best_efficiency()
