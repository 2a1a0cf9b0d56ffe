"""The design spaces that `tune()` adds to MetaSchedule's."""

import math

import numpy as np
import pytest
import tvm
from support import drive, gather, matmul, random_inputs, run_kernel
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch
from tvm_droplet.schedules.registers import VectorUnit
from tvm_droplet.schedules.row_reductions import row_by_row
from tvm_droplet.search.core.sketch import tiles_of
from tvm_droplet.search.space import Point, Space
from tvm_droplet.tuner.contexts import make_context
from tvm_droplet.tuner.workload import of_kernels
from tvm_droplet.zoo.kernels import make_kernel

PACKED = "sample_partitioned_tile"


def of_topi(operator, *shape):
    x = te.placeholder(shape, name="x")
    return te.create_prim_func([x, operator(x)])


def context_of(func, target):
    func = make_kernel(func) if isinstance(func, str) else func
    return make_context(of_kernels("k", {"k": func}, {}).tasks[0], target, DropletSearch(), 1)


def space_of(context, design_spaces):
    return Space(context, design_spaces)


def packed_spaces(context):
    return [space for space in context.generate_design_space() if PACKED in str(space.trace)]


def row_spaces(context):
    return row_by_row(tvm.s_tir.Schedule(context.mod, seed=1), VectorUnit(256, 16, 2))


def assert_computes_the_same(context, schedule):
    """After the round trip through a record, which a TVM without this package must replay."""
    workload = ms.database.Workload(context.mod)
    stored = ms.database.TuningRecord(schedule.trace, workload, [1.0], context.target, [])
    mod = ms.database.TuningRecord.from_json(stored.as_json(), workload).as_measure_candidate()
    inputs = random_inputs(context.mod["main"])
    expected = run_kernel(context.mod, context.target, *inputs)
    actual = run_kernel(mod.sch.mod, context.target, *inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_prime_extents_get_a_padded_space(target):
    context = context_of("matmul:m=67,k=131,n=61", target)
    padded = [c for c in drive(context, 8)[0] if "pad_einsum" in str(c.sch.trace)]
    assert len(padded) >= 5
    a, b = random_inputs(context.mod["main"])
    for candidate in padded[:3]:
        np.testing.assert_allclose(run_kernel(candidate.sch.mod, target, a, b), a @ b, atol=1e-3)
        assert_computes_the_same(context, candidate.sch)


@pytest.mark.parametrize(
    ("kernel", "spaces"),
    [
        ("dense:m=16,k=32,n=256", 1),
        ("matmul:m=263,k=67,n=131", 2),
        ("batch_matmul:batch=3,m=12,k=16,n=160", 1),
        ("conv2d_nhwc:channels=8,size=6,filters=160,stride=2", 1),
    ],
)
def test_long_rows_get_a_packed_space(kernel, spaces, target):
    context = context_of(kernel, target)
    space, rng = space_of(context, packed_spaces(context)), np.random.default_rng(0)
    assert len(space.design_sketches) == spaces
    for sketch in space.design_sketches:
        _, schedule = space.replay(Point(sketch, space.subspace(sketch).fitted(rng)), 1)
        assert_computes_the_same(context, schedule)


def test_starts_and_moves_keep_many_rows_for_each_panel(target):
    context = context_of("matmul:m=1000,k=64,n=256", target)
    space, rng = space_of(context, packed_spaces(context)), np.random.default_rng(0)
    starts = [Point(0, space.subspace(0).fitted(rng)) for _ in range(20)]
    rows = [point.values[0] for point in (*starts, *space.neighbours(starts[0], 1))]
    assert all(math.prod(tile) == 1000 and math.prod(tile[2:]) % 200 == 0 for tile in rows)
    assert any(math.prod(tile[:2]) > 1 for tile in rows)
    assert rows[0] in tiles_of(space.replay(starts[0], 1)[1].trace)


@pytest.mark.parametrize(
    "func",
    [
        lambda: "matmul:m=64,k=64,n=64",
        lambda: "dense:m=1,k=64,n=256",
        lambda: matmul(64, 256, 256),
        lambda: make_kernel("matmul:m=64,k=64,n=256").with_attr("layout_free_buffers", [1]),
    ],
    ids=["short rows", "no reuse", "transposed", "repacked when compiling"],
)
def test_nothing_is_packed_in_vain(func, target):
    assert not packed_spaces(context_of(func(), target))


@pytest.mark.parametrize(
    "func",
    [
        lambda: "softmax:rows=6,columns=40",
        lambda: "layer_norm:rows=5,columns=96",
        lambda: "reduce:batch=2,rows=3,columns=64",
        lambda: of_topi(topi.nn.log_softmax, 2, 3, 48),
        lambda: of_topi(lambda x: x - topi.max(x, -1, keepdims=True), 1, 4, 32),
        lambda: of_topi(lambda x: topi.sum(x, (1, 2)), 4, 3, 32),
        lambda: matmul(1, 64, 12),
    ],
    ids=["softmax", "norm", "sum", "three axes", "kept axis", "two axes", "matvec"],
)
def test_rows_are_reduced_in_vectors_under_one_parallel_loop(func, target):
    context = context_of(func(), target)
    (design,) = row_spaces(context)
    space = space_of(context, [design])
    for seed in 1, 2:
        _, schedule = space.replay(Point(0, (None,) * len(space.subspace(0).axes)), seed)
        script = schedule.mod.script()
        assert script.count("T.parallel") == 1 and "_rf_update" in script
        assert_computes_the_same(context, schedule)


@pytest.mark.parametrize(
    "func",
    [
        lambda: "relu:rows=8,columns=8",
        lambda: "softmax:rows=8,columns=67",
        lambda: matmul(16, 64, 16),
        lambda: of_topi(lambda x: topi.sum(x, 0), 64, 64),
        lambda: of_topi(topi.sum, 64, 64),
        gather,
        lambda: of_topi(lambda x: topi.any(topi.greater(x, 1.0), 1), 8, 64),
        lambda: of_topi(lambda x: topi.sum(x, 1), 0, 16),
    ],
    ids=["no reduction", "prime", "reuse", "columns", "one sum", "gather", "boolean", "empty"],
)
def test_other_kernels_get_no_space_for_rows(func, target):
    assert not row_spaces(context_of(func(), target))


def test_tuning_tries_the_space_for_rows_and_names_its_moves(target):
    context = context_of("reduce:batch=8,rows=8,columns=128", target)
    tried = [str(c.sch.trace) for batch in drive(context, 8) for c in batch]
    assert any("rfactor" in trace and "sample_perfect_tile" not in trace for trace in tried)
    space = space_of(context, row_spaces(context))
    centre = Point(0, space.subspace(0).example)
    assert space.describe(centre, next(space.neighbours(centre, 1))).startswith("vector width")
