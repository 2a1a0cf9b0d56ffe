"""No values make a library kill its caller, and a kernel that updates in place gets its input."""

import numpy as np
import pytest
import tvm
from support import update
from tvm import relax, te
from tvm.script import tirx as T

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload


@pytest.fixture
def library_of(target, tmp_path):
    def make(source, **options):
        workload = read_workload(source, target, **options)
        export(workload, None, TargetMachine(target), tmp_path / "library.so", {})
        return tvm_droplet.load(tmp_path / "library.so")

    return make


@T.prim_func(s_tir=True)
def histogram(at: T.Buffer((4,), "int32"), counts: T.Buffer((8,), "int32")):
    for i in range(8):
        counts[i] = 0
    for i in range(4):
        counts[at[i]] = counts[at[i]] + 1


def test_a_tensor_that_is_updated_in_place_is_an_input(library_of):
    library, x, y = library_of(update), np.float32([1, 2, 3, 4]), np.ones(4, "float32")
    assert library(y, x).tolist() == library.run({"x": x, "y": y})[0].tolist() == [3, 4, 5, 6]
    assert y.tolist() == [1] * 4
    with pytest.raises(InputError, match=r"takes 2 inputs \(y, x\), not 1"):
        library(x)
    for call in (lambda: library(x=x), lambda: library.run({"x": x}, out={"y": y})):
        with pytest.raises(InputError, match="no array was given for the input 'y'"):
            call()


def test_a_tensor_that_is_overwritten_in_part_is_an_input(library_of):
    @T.prim_func(s_tir=True)
    def append(cache: T.Buffer((3, 2), "float32"), at: T.Buffer((1,), "int32")):
        for i in range(2):
            with T.sblock("append"):
                v = T.axis.spatial(2, i)
                cache[at[0], v] = 7.0

    assert library_of(append)(np.ones((3, 2), "f"), np.int32([1]))[:, 0].tolist() == [1, 7, 1]


def test_a_store_outside_its_tensor_raises(library_of):
    library = library_of(histogram)  # it reads its output, but only after clearing it
    assert library(np.int32([1, 1, 7, 0])).tolist() == [1, 2, 0, 0, 0, 0, 0, 1]
    with pytest.raises(InputError, match="takes 1 inputs"):
        library()
    for outside in 8, -1, 2**30:
        with pytest.raises(InputError, match="outside its table"):
            library(np.int32([0, outside, 0, 0]))


def test_a_parallel_kernel_raises_and_stays_usable(library_of):
    rows = 4096
    table, at = te.placeholder((10, 32), name="table"), te.placeholder((rows,), "int32", "at")
    out = te.compute((rows, 32), lambda i, j: table[100 // at[i], j], "out")
    values, divisors = np.ones((10, 32), "float32"), np.full(rows, 50, "int32")
    library = library_of(te.create_prim_func([table, at, out]), inputs={"at": divisors * 0 + 101})
    for divisor, fault in (0, "divided by 0"), (1, "outside its table"):
        with pytest.raises(InputError, match=fault):
            library(values, np.r_[divisors[1:], np.int32(divisor)])
    assert library(values, divisors).all()


def test_a_sparse_product_with_offsets_beyond_its_values(library_of):
    @T.prim_func(s_tir=True)
    def row_sums(
        at: T.Buffer((3,), "int32"), x: T.Buffer((5,), "int32"), y: T.Buffer((2,), "int32")
    ):
        for i in range(2):
            y[i] = 0
            for k in range(at[i + 1] - at[i]):
                y[i] = y[i] + x[at[i] + k]

    offsets, x = np.int32([0, 2, 5]), np.arange(5, dtype="int32")
    library = library_of(row_sums, inputs={"at": offsets})
    assert library(offsets, x).tolist() == [1, 9]
    with pytest.raises(InputError, match="outside its table"):
        library(offsets * 10**6, x)


def test_a_relax_module_is_guarded(library_of):
    builder = relax.BlockBuilder()
    a, b = (relax.Var(name, relax.TensorType((2,), "int32")) for name in "ab")
    with builder.function("main", [a, b]):
        builder.emit_func_output(builder.emit(relax.op.floor_divide(a, b)))
    library = library_of(builder.get())
    assert library(np.int32([7, -7]), np.int32([2, 2])).tolist() == [3, -4]
    with pytest.raises(InputError, match="divided by 0"):
        library(np.int32([7, -7]), np.int32([2, 0]))


def test_a_boolean_row_reduction(library_of):
    x, k = te.placeholder((4, 256), "bool", "x"), te.reduce_axis((0, 256), "k")
    any_of = te.comm_reducer(
        lambda a, b: tvm.tirx.Or(a, b), lambda _: tvm.tirx.const(False, "bool")
    )
    library = library_of(te.create_prim_func([x, te.compute((4,), lambda i: any_of(x[i, k], k))]))
    copy = library_of(te.create_prim_func([x, te.compute((256, 4), lambda i, j: x[j, i])]))
    assert copy(np.eye(4, 256, 1, bool))[1, 0]
    assert library(np.eye(4, 256, 254, bool)).tolist() == [True, True, False, False]


@pytest.mark.parametrize("names", [("a.b", "a_b", "a_b_2"), ("\u52a0\u6cd5", "\u4e58\u6cd5")])
def test_names_with_one_c_spelling_all_export(names, library_of):
    def adding(number):
        x = te.placeholder((2,), name="x")
        return te.create_prim_func([x, te.compute((2,), lambda i: x[i] + number)])

    functions = {n: adding(i + 1).with_attr("global_symbol", n) for i, n in enumerate(names)}
    library = library_of(tvm.IRModule(functions))
    assert [library[n](np.zeros(2, "f"))[0] for n in names] == list(range(1, len(names) + 1))
