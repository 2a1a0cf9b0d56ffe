"""The default schedule is parallel and vectorised, and changes no result."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.s_tir import Schedule
from tvm.target import Target

from tvm_droplet.compiler.build import _as_scheduled
from tvm_droplet.frontend.onnx.ops.norms import layer_norm
from tvm_droplet.graph import legalize
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.loops import default


def conv(x, w, groups=1):
    return topi.nn.relu(topi.nn.conv(x, w, 1, 1, 1, groups, "NHWC", "HWIO"))


HASWELL = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}
LARGE = {
    "conv": (conv, [(1, 13, 13, 8), (3, 3, 8, 24)]),
    "depthwise conv": (lambda x, w: conv(x, w, 32), [(1, 14, 14, 32), (3, 3, 1, 32)]),
    "matmul of prime sizes": (topi.nn.matmul, [(17, 13), (13, 131)]),
    "dense": (topi.nn.dense, [(6, 128), (20, 128)]),
    "pool": (
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1,) * 4, "avg", layout="NHWC"),
        [(1, 16, 16, 32)],
    ),
    "softmax": (topi.nn.softmax, [(96, 128)]),
    "layer norm": (lambda x, g: layer_norm(x, g, g, 1, 1e-5), [(96, 128), (128,)]),
    "concat": (lambda a, b: legalize.concat([a, b, a], 1), [(128, 32), (128, 48)]),
    "long vector of prime size": (lambda x: x * x + x, [(10007,)]),
    "transpose": (topi.transpose, [(100, 96)]),
}
ODD = {
    "scalar": (lambda x: x + x, [()]),
    "outer product": (topi.nn.matmul, [(4, 1), (1, 64)]),
    "sum of all": (topi.sum, [(16, 64)]),
    "argmax": (lambda x: topi.argmax(x, 1), [(8, 64)]),
    "running sum": (lambda x: topi.cumsum(x, 1), [(4, 16)]),
    "nothing to add": (topi.nn.matmul, [(4, 0), (0, 4)]),
}


def schedule_and_compare(compute, shapes, target):
    inputs = [te.placeholder(shape, name=f"x{i}") for i, shape in enumerate(shapes)]
    output = compute(*inputs)
    func = te.create_prim_func([*inputs, output])
    scheduled = _as_scheduled(func, default_schedule(func, target))
    generator = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(generator.standard_normal(shape, "float32")) for shape in shapes]
    results = []
    for version in (func, scheduled):
        result = tvm.runtime.tensor(np.zeros(tuple(map(int, output.shape)), str(output.dtype)))
        tvm.tirx.build(version, target=target)(*arrays, result)
        results.append(result.numpy())
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4, atol=1e-4)
    return scheduled.script()


@pytest.mark.parametrize("name", LARGE)
def test_large_kernels_are_parallel_and_vectorised(name, target):
    script = schedule_and_compare(*LARGE[name], target)
    assert "T.parallel(" in script
    assert "T.vectorized(" in script


@pytest.mark.parametrize("name", ODD)
def test_odd_kernels_stay_right(name, target):
    assert "is_scheduled" in schedule_and_compare(*ODD[name], target)


def test_sums_are_kept_in_vectors_that_llvm_leaves_whole():
    a, b = te.placeholder((16, 32)), te.placeholder((32, 48))
    func = te.create_prim_func([a, b, topi.nn.matmul(a, b)])
    schedule = default_schedule(func, Target(HASWELL))
    *_, rows, vectors, lanes = schedule.get_loops(schedule.get_sblock("T_matmul_NN_update"))
    assert [int(schedule.get(loop).extent) for loop in (rows, vectors, lanes)] == [4, 3, 8]
    code = tvm.tirx.build(schedule.mod, Target(HASWELL)).inspect_source("ll")
    assert set(re.findall(r"phi <(\d+) x float>", code)) == {"8"}


def test_a_small_kernel_stays_on_one_thread(target):
    assert "T.parallel(" not in schedule_and_compare(topi.nn.relu, [(8, 64)], target)


def kernel_of(compute, *shapes):
    inputs = [te.placeholder(shape, name=f"x{i}") for i, shape in enumerate(shapes)]
    return te.create_prim_func([*inputs, compute(*inputs)])


def test_the_rules_get_only_what_no_quick_plan_serves(monkeypatch):
    cases = LARGE | ODD | {"odd rows": (topi.nn.softmax, [(2, 7 * 11 * 13)])}
    funcs = {name: kernel_of(compute, *shapes) for name, (compute, shapes) in cases.items()}
    ruled = []

    def block_by_block(func, _cpu):
        ruled.extend(name for name in funcs if funcs[name].same_as(func))
        return Schedule(func)

    monkeypatch.setattr(default, "block_by_block", block_by_block)
    for func in funcs.values():
        default_schedule(func, Target(HASWELL))
    short_tiles = ["long vector of prime size", "transpose"]
    assert ruled == [*short_tiles, "scalar", "argmax", "running sum", "nothing to add", "odd rows"]


def test_a_norm_passes_over_each_row_while_it_is_in_the_cache():
    func = kernel_of(LARGE["layer norm"][0], (96, 128), (128,))
    body = default_schedule(func, Target(HASWELL)).mod["main"].body.block.body
    assert isinstance(body, tvm.tirx.For), "one loop over rows, and none for each stage"


def test_weights_that_only_a_record_would_repack_are_read_as_they_are():
    func = kernel_of(topi.nn.dense, (1, 128), (64, 128))
    free = func.with_attr("layout_free_buffers", [1])
    bodies = (default_schedule(x, Target(HASWELL)).mod["main"].body for x in (func, free))
    tvm.ir.assert_structural_equal(*bodies, map_free_vars=True)


def test_a_remembered_schedule_is_not_changed_by_its_user():
    func, target = kernel_of(topi.nn.relu, (8, 64)), Target(HASWELL)
    first = default_schedule(func, target)
    script = first.mod.script()
    first.add_unit_loop(first.get_sblock("compute"))
    assert default_schedule(func, target).mod.script() == script != first.mod.script()


@pytest.mark.parametrize("shape", [(3, 200, 64), (3, 5, 7, 256)])
def test_cores_get_equal_shares_whatever_the_outermost_axis(shape):
    target = Target(HASWELL | {"num-cores": 2})
    schedule = default_schedule(kernel_of(topi.nn.relu, shape), target)
    loop = schedule.get(schedule.get_loops(schedule.get_sblock("compute"))[0])
    assert loop.kind == tvm.tirx.ForKind.PARALLEL
    assert int(loop.extent) % 2 == 0 or int(loop.extent) >= 15
