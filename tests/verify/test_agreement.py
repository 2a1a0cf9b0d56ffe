"""What counts as the same output."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te, tirx

from tvm_droplet.verify.agreement import (
    QUANTISED,
    Tolerance,
    mismatch,
    model_tolerance,
    schedule_tolerance,
)
from tvm_droplet.verify.unscheduled import UnscheduledKernel

FLOAT32 = model_tolerance(["int64", "float32"])


def compare(actual, expected, dtype="float32"):
    return mismatch(np.array(actual, dtype), np.array(expected, dtype), FLOAT32)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([100.001, 1e-4], [100, -1e-4]),
        ([1e-8, 0], [-1e-8, 1e-9]),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1]),
        ([], []),
    ],
)
def test_rounding_is_accepted(actual, expected):
    assert compare(actual, expected) is None


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.01, 2], [1, 2]),
        ([np.nan, 2], [1, 2]),
        ([np.inf, 3], [np.inf, 2]),
        ([0, 1e-4], [1e-4] * 2),
    ],
)
def test_one_wrong_value_is_found(actual, expected):
    assert "differs in 1 of 2 values" in compare(actual, expected)


def test_integers_must_be_equal():
    assert "differs" in compare([10**9 + 1], [10**9], "int64")


def test_shapes_and_types_must_be_equal():
    assert "shape 1x2, not 2" in compare([[1, 1]], [1, 1])
    assert "float64, not float32" in mismatch(np.ones(1), np.ones(1, "f"), FLOAT32)


def test_no_tolerance_excuses_an_integer():
    expected = np.arange(10**6, 10**6 + 5)
    assert "1 of 5" in mismatch(expected + (np.arange(5) == 3), expected, Tolerance(0.5))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_wrong_floats_fail_in_every_precision(dtype):
    expected = np.random.default_rng(0).normal(size=256).astype(dtype)
    tolerance = schedule_tolerance([np.dtype(dtype).name], 10**6)
    assert mismatch(expected.copy(), expected, tolerance) is None
    assert mismatch(expected[::-1].copy(), expected, tolerance)
    assert mismatch(
        np.where(np.arange(256) == 7, np.nan, expected).astype(dtype), expected, tolerance
    )


def test_a_huge_value_does_not_excuse_errors_elsewhere():
    expected = np.array([-1e30, *range(1, 20)], "float32")
    assert mismatch(expected + 1, expected, Tolerance(1e-4))
    assert mismatch(expected + 1, expected, FLOAT32)


def test_the_bytes_of_a_quantised_model_may_be_a_step_off():
    expected = np.array([0, 100, 200], "uint8")
    assert mismatch(expected + 1, expected, QUANTISED) is None
    assert mismatch(expected + 1, expected, FLOAT32) and mismatch(
        expected + 40, expected, QUANTISED
    )


@pytest.mark.parametrize("masks", [1, 20, 2000])
@pytest.mark.parametrize("tolerance", [FLOAT32, QUANTISED])
def test_no_share_of_masks_moves_the_scale(masks, tolerance):
    expected = np.array([-1e4] * masks + [1, 2, 3], "float32")
    assert "in 3 of" in mismatch(expected + 1, expected, tolerance)


def test_a_kernel_that_rounds_to_bytes_may_be_off_by_one_step():
    x = te.placeholder((64,), name="x")
    y = te.compute((64,), lambda i: tirx.nearbyint(x[i] * 3).astype("int8"))
    reference = UnscheduledKernel(tvm.IRModule({"main": te.create_prim_func([x, y])})).reference({})
    (steps,) = reference.outputs
    assert reference.mismatch([steps + 1]) is None and reference.mismatch([steps + 2])
