import logging

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import SBlock, SBlockRealize

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.compiler.chunks import is_separable
from tvm_droplet.loops.loop_nest import opaque_block
from tvm_droplet.tuner.reading import read_workload


def rows(formula, dtype="int32", columns=16):
    n = tvm.ir.Var("n", dtype)
    a, b = te.placeholder((n, 16), name="A"), te.placeholder((16, 16), name="B")
    return te.create_prim_func([a, b, te.compute((n, columns), formula(a, b, n), name="C")])


def product(a, b, _):
    k = te.reduce_axis((0, 16), "k")
    return lambda i, j: te.sum(a[i, k] * b[k, j], k)


def column_sums(a, _, n):
    k = te.reduce_axis((0, n), "k")
    return lambda i, j: te.sum(a[k, j], k)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize(("dtype", "trials"), [("int32", 0), ("int64", 8)])
def test_a_matmul_for_any_number_of_rows(dtype, trials, tmp_path, warm_workers):
    options = {"shapes": {"n": "0..70"}, "typical": {"n": 21}, "work_dir": tmp_path}
    result = tvm_droplet.tune(rows(product, dtype), trials=trials, **options)
    assert [task.name for task in result.tasks] == [f"main at n={n}" for n in (21, 32, 8, 2, 1)]
    result.export(tmp_path / "rows.so")
    libraries = [tmp_path / "rows.so", *result.deploy(tmp_path / "net")[:1]]
    for library in map(tvm_droplet.load, libraries):
        for n in range(71):
            a, b = normal(n, 16), normal(16, 16)
            np.testing.assert_allclose(library(a, b), a @ b, atol=1e-4, strict=True)
        with pytest.raises(InputError, match="dimension 'n' is 71 in input 'A'"):
            library(normal(71, 16), b)


def test_a_sum_along_the_range(tmp_path, warm_workers, caplog):
    with caplog.at_level(logging.WARNING):
        read_workload(rows(column_sums), tvm_droplet.host_target(), shapes={"n": "1..40"})
    assert "cannot be cut into chunks" in caplog.text
    options = {"shapes": {"A": ("1..40", 16)}, "typical": {"n": 24}, "work_dir": tmp_path}
    tvm_droplet.tune(rows(column_sums), trials=4, **options).export(tmp_path / "sums.so")
    for n in 1, 23, 24, 25, 40:
        sums = tvm_droplet.load(tmp_path / "sums.so")(a := normal(n, 16), normal(16, 16))
        np.testing.assert_allclose(sums, np.tile(a.sum(0), (n, 1)), atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (product, True),
        (lambda a, b, n: lambda i, j: a[i, 15 - j] + b[0, j], True),
        (column_sums, False),
        (lambda a, b, n: lambda i, j: a[n - 1 - i, j], False),
        (lambda a, b, n: lambda i, j: a[i, j] - a[0, j], False),
        (lambda a, b, n: lambda i, j: a[i, j] + i.astype("float32"), False),
        (lambda a, b, n: lambda i, j: a[i, j] / n.astype("float32"), False),
        (lambda a, b, n: lambda i, j: a[i, j] * b[i % 16, j], False),
    ],
)
def test_only_independent_steps_are_cut_into_chunks(formula, expected, target):
    workload = read_workload(rows(formula), target, shapes={"n": "1..9"})
    assert is_separable(workload.kernels["main"]) == expected


def test_an_output_without_the_range_is_not_written_for_each_chunk(target):
    a, b = te.placeholder((tvm.ir.Var("n", "int32"),), name="A"), te.placeholder((4,), name="B")

    def doubled(x):
        return lambda i: 2 * x[i]

    outputs = (te.compute(x.shape, doubled(x), name=2 * x.name) for x in (a, b))
    workload = read_workload(te.create_prim_func([a, b, *outputs]), target, shapes={"n": "0..9"})
    assert not is_separable(workload.kernels["main"])


def test_an_update_in_place_with_its_length_as_an_argument(tmp_path):
    n, step, axis = (tvm.ir.Var(name, "int32") for name in ("n", "i", "v"))
    y, x = (tvm.tirx.decl_buffer((n,), "float32", name) for name in "yx")
    store = tvm.tirx.BufferStore(y, y[axis] * 2.0 + x[axis], [axis])
    spatial, own = tvm.tirx.IterVar((0, n), axis, 0), slice(axis, axis + 1)
    block = SBlockRealize([step], True, SBlock([spatial], [y[own], x[own]], [y[own]], "y", store))
    loop = tvm.tirx.For(step, 0, n, tvm.tirx.ForKind.SERIAL, block)
    update = tvm.tirx.PrimFunc([n, y, x], opaque_block("root", loop)).with_attr("s_tir", True)
    result = tvm_droplet.tune(update, shapes={"n": "4..400:4"}, trials=0, work_dir=tmp_path)
    result.export(tmp_path / "update.so")
    x = normal(364)
    np.testing.assert_allclose(tvm_droplet.load(tmp_path / "update.so")(x, x), 3 * x, rtol=1e-6)


def test_a_range_that_makes_a_size_negative(target):
    a = te.placeholder((tvm.ir.Var("n", "int32"),), name="A")
    steps = te.compute((a.shape[0] - 1,), lambda i: a[i + 1] - a[i])
    with pytest.raises(InputError, match="at n=0, a tensor of main has a negative size"):
        read_workload(te.create_prim_func([a, steps]), target, shapes={"n": "0..9"})


def test_one_size_makes_an_ordinary_kernel_and_none_is_refused(target):
    workload = read_workload(rows(product), target, shapes={"n": 12})
    assert not workload.kernels and list(workload.tasks[0].func.params[0].shape) == [12, 16]
    with pytest.raises(InputError, match=r"dynamic dimensions \(n\).*--shape n=1..128"):
        read_workload(rows(product), target)
