"""The default schedule is parallel and vectorised, and changes no result."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.target import Target

from tvm_droplet.compiler.build import _as_scheduled
from tvm_droplet.frontend.onnx.ops.norms import layer_norm
from tvm_droplet.graph import legalize
from tvm_droplet.layers.default import default_schedule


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
