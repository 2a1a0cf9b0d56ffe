"""An input that gets another type keeps its values, or is refused."""

import math

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import pytest
from onnx.helper import make_node as node

from tvm_droplet import InputError, load
from tvm_droplet.runtime.tensors import TensorSpec
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.verify.inputs import fitted

KEPT = [
    ("int32", [-(2**31), 2**31 - 1]),
    ("uint8", [0, 255]),
    ("uint8", (True, 7)),
    ("uint32", 2**32 - 1),
    ("uint64", [[1, 2**64 - 1]]),
    ("uint64", [np.uint64(2**63 + 1), np.int8(1)]),
    ("int64", [np.uint64(2**53 + 1), np.int8(1)]),
    ("int64", []),
    ("bool", [0, 1]),
    ("float32", [2**24, -3]),
    ("float32", 0.5),
    ("float16", [math.inf, -math.inf, 65504.0]),
    ("bfloat16", [1.5, -256]),
]
LOST = [
    ("int32", [1, 2**32 + 5]),
    ("int32", [np.array([1]), np.array([2**32 + 5])]),
    ("int32", 2**31),
    ("int8", [128]),
    ("uint8", [256]),
    ("uint8", [-1]),
    ("uint64", [-1]),
    ("uint64", [-1, 2**63]),
    ("uint64", [2**64]),
    ("int64", [1, 2**63]),
    ("int32", [1.5]),
    ("int32", [math.nan]),
    ("int32", ["1"]),
    ("int32", [None]),
    ("int32", [[1], []]),
    ("bool", [2]),
    ("float32", [2**24 + 1]),
    ("float64", [2**53 + 1]),
    ("float32", [1e39]),
    ("float32", [1j]),
    ("float16", [70000]),
    ("float16", [-70000.0]),
    ("bfloat16", [257]),
    ("float8_e4m3fn", [math.inf]),
    ("float4_e2m1fn", [100.0]),
    ("float4_e2m1fn", [math.nan]),
]
both_ways_in = pytest.mark.parametrize("read", [TensorSpec.checked, fitted])


@both_ways_in
def test_numbers_that_fit_are_kept(read):
    for dtype, numbers in KEPT:
        array = read(TensorSpec("x", np.shape(numbers), dtype), numbers)
        assert (array.dtype, array.tolist()) == (dtype, np.array(numbers, object).tolist())


@both_ways_in
def test_floats_are_rounded_to_the_nearest(read):
    numbers = [0.1, math.nan, 1e-60, 3e38]
    array = read(TensorSpec("x", (4,), "float32"), numbers)
    np.testing.assert_array_equal(array, np.float32(numbers))


@both_ways_in
@pytest.mark.parametrize(("dtype", "numbers"), LOST, ids=str)
def test_numbers_that_would_change_are_refused(dtype, numbers, read):
    with pytest.raises(InputError, match=r"'x' (must be \w+, not|cannot be read)"):
        read(TensorSpec("x", np.array(numbers, object).shape, dtype), numbers)


def test_arrays_of_64_bits_are_narrowed_for_the_check_if_they_fit():
    assert fitted(TensorSpec("x", (1,), "uint8"), np.array([255])).tolist() == [255]
    for dtype, lost in ("uint64", -1), ("float32", 1e39), ("float8_e4m3fn", math.inf):
        with pytest.raises(InputError, match=f"{dtype} cannot hold"):
            fitted(TensorSpec("x", (1,), dtype), np.array([lost]))


def test_a_library_takes_lists(make_model, target, tmp_path):
    nodes = [node("Identity", ["a"], ["y"]), node("Identity", ["b"], ["z"])]
    inputs, outputs = {"a": ([2], "int32"), "b": ([2], "uint8")}, {"y": "int32", "z": "uint8"}
    workload = read_workload(make_model(nodes, inputs, outputs=outputs), target)
    export(workload, None, TargetMachine(target), tmp_path / "net.so", {})
    library = load(tmp_path / "net.so")
    assert [x.tolist() for x in library([1, -2], [3, 255])] == [[1, -2], [3, 255]]
    with pytest.raises(InputError, match="int32 cannot hold 4294967301"):
        library([1, 2**32 + 5], [3, 255])
