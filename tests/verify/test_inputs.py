import numpy as np
import pytest
import tvm
from support import gather, matmul
from tvm import te

from tvm_droplet import InputError
from tvm_droplet.measure.kernel_host import draw_blindly
from tvm_droplet.verify.inputs import draw_inputs, kernel_integers
from tvm_droplet.verify.parameters import Parameter, parameters_of
from tvm_droplet.verify.unscheduled import UnscheduledKernel

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]


def make_arguments(parameters, given):
    return list(draw_inputs(parameters, given, kernel_integers).values())


def reference_of(func):
    return UnscheduledKernel(tvm.IRModule({"main": func})).reference({})


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, "bool"])
def test_inputs_are_valid_and_varied_in_every_dtype(dtype):
    (array,) = make_arguments([Parameter("x", (40, 50), dtype)], {})
    values = tvm.runtime.tensor(array).numpy().astype("float64")
    assert str(array.dtype) == dtype and array.shape == (40, 50)
    assert np.isfinite(values).all() and np.abs(values).max() <= 255
    assert len(np.unique(values)) >= (2 if dtype == "bool" else 20)
    assert "int" not in dtype or values.all()


def lookup(index_of, through_intermediate=False):
    table, index = te.placeholder((64,), name="table"), te.placeholder((4,), "int32", name="index")
    source = index
    if through_intermediate:
        source = te.compute((4,), lambda i: index[i].astype("int64") * 2, name="doubled")
    out = te.compute((4, 8), lambda i, j: table[index_of(source[i], j)], name="out")
    return te.create_prim_func([table, index, out])


@pytest.mark.parametrize(
    ("func", "limit"),
    [
        (gather(16, 8), 16),
        (lookup(lambda index, j: index * 8 + j), 8),
        (lookup(lambda index, j: index + j), 57),
        (lookup(lambda index, j: index, through_intermediate=True), 32),
    ],
)
def test_indices_stay_in_range(func, limit):
    table, index, out = parameters_of(func)
    assert (table.index_limit, index.index_limit) == (None, limit)
    assert [p.is_output for p in (table, index, out)] == [False, False, True]
    assert 0 <= make_arguments([index], {})[0].min() <= make_arguments([index], {})[0].max() < limit


def test_without_the_kernel_an_integer_is_safe_as_an_index_or_a_divisor():
    guessed = [("a", (16, 8), "float32"), ("i", (400,), "int64"), ("b", (400, 8), "float32")]
    assert set(draw_blindly([Parameter(*spec) for spec in guessed], {})["i"]) == set(range(1, 8))


def test_supplied_inputs_are_used_and_checked():
    parameters, index = parameters_of(gather()), np.array([3, 3, 0, 1], "int32")
    for key in ("index", 1):
        np.testing.assert_array_equal(make_arguments(parameters, {key: index})[1], index)
    narrowed = make_arguments(parameters, {"index": index.astype("int64")})[1]
    np.testing.assert_array_equal(narrowed, index, strict=True)
    with pytest.raises(InputError, match=r"'index' must be int32, not int64"):
        make_arguments(parameters, {"index": index.astype("int64") + 2**32})


def test_a_logarithm_gets_positive_inputs():
    x = te.placeholder((64,), name="x")
    func = te.create_prim_func([x, te.compute((64,), lambda i: te.log(x[i]))])
    reference = reference_of(func)
    np.testing.assert_allclose(reference.outputs[0], np.log(reference.inputs["x"]), rtol=1e-5)
    assert np.isfinite(reference.outputs[0]).all()


def test_one_term_dropped_from_a_long_sum_is_not_rounding():
    reference = reference_of(matmul(8, 4096, 8))
    a, b, _ = reference.inputs.values()
    assert reference.mismatch([a @ b.T]) is None
    assert "differs in" in reference.mismatch([a[:, 1:] @ b[:, 1:].T])
