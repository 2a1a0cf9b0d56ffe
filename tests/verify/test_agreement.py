"""What counts as the same output."""

import numpy as np
import pytest

from tvm_droplet.verify.agreement import disagreement, tolerance_for

FLOAT32 = tolerance_for(["int64", "float32"])


def compare(actual, expected, dtype="float32"):
    return disagreement(["y"], [np.array(actual, dtype)], [np.array(expected, dtype)], FLOAT32)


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
    assert "float64, not float32" in disagreement(["y"], [np.ones(1)], [np.ones(1, "f")], FLOAT32)
