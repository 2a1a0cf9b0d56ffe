"""The functions that stand in for calls of the C library."""

import numpy as np
import pytest
import tvm
from scipy import special
from support import run_kernel
from tvm import te

import tvm_droplet
from tvm_droplet.program.finishing import finished
from tvm_droplet.zoo.kernels import make_kernel

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "atanh": np.arctanh, "erf": special.erf}
SPECIAL = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, 88.72, 88.73, -103.9])
# Every sign and exponent, subnormal numbers and NaNs among them.
SPREAD = np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)
VALUES = np.resize(np.concatenate([SPECIAL, SPREAD]), 1 << 20)


def vectorised(name, dtype="float32"):
    x = te.placeholder(VALUES.shape, dtype)
    y = te.compute(x.shape, lambda i: getattr(te, name)(x[i]), name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 16])[1])
    return schedule.mod


@pytest.mark.parametrize("has_fma", [True, False])
@pytest.mark.parametrize("name", EXACT)
def test_within_4_ulp_and_right_at_zeros_infinities_and_nan(name, has_fma, target):
    target = target if has_fma else tvm.target.Target("llvm")
    actual = run_kernel(finished(vectorised(name), target), target, VALUES)
    with np.errstate(all="ignore"):
        exact = EXACT[name](VALUES.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite, zero = np.isfinite(rounded), rounded == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= 4


@pytest.mark.parametrize("name", [*EXACT, "sigmoid"])
def test_only_float32_loses_its_calls(name, target):
    def has_calls(dtype):
        code = tvm.tirx.build(finished(vectorised(name, dtype), target), target).inspect_source(
            "ll"
        )
        return any(f"@{prefix}{n}" in code for n in EXACT for prefix in ("", "llvm."))

    assert has_calls("float64") and not has_calls("float32")


def test_a_library_has_them_and_a_masked_softmax_gives_exact_zeros(tmp_path):
    kernel, path = make_kernel("softmax:rows=4,columns=32"), tmp_path / "softmax.so"
    tvm_droplet.tune(kernel, trials=0, work_dir=tmp_path / "work", progress=False).export(path)
    assert b"expf" not in path.read_bytes()
    x = np.tile(np.float32([1, -np.inf, -1e9, 1]), (4, 8))
    y = tvm_droplet.load(path)(x)
    np.testing.assert_array_equal(y, np.tile(np.float32([1, 0, 0, 1]) / 16, (4, 8)))
