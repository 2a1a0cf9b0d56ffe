"""The functions that stand in for calls of the C library."""

import numpy as np
import pytest
import tvm
from scipy import special
from support import run_kernel
from tvm import te

import tvm_droplet
from tvm_droplet.program.finishing import finished
from tvm_droplet.program.pipeline import pipeline_for
from tvm_droplet.zoo.kernels import make_kernel

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "atanh": np.arctanh, "erf": special.erf}
EXACT |= {"atan": np.arctan, "asin": np.arcsin, "acos": np.arccos}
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
def test_in_tvms_own_pipeline_only_float32_loses_its_calls(name, target):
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


def late(function, dtype, target, *arrays):
    inputs = [te.placeholder(arrays[0].shape, dtype) for _ in arrays]
    y = te.compute(inputs[0].shape, lambda i: function(*(x[i] for x in inputs)), name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([*inputs, y]))
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 8])[1])
    built = tvm.tirx.build(finished(schedule.mod, target), target, pipeline_for(target))
    tensors = list(map(tvm.runtime.tensor, [*arrays, np.empty_like(arrays[0])]))
    built(*tensors)
    return tensors[-1].numpy()


def arguments(dtype, seed, scales):
    """Special values, any bits, numbers of several sizes, and those next to quarter turns."""
    rng, count = np.random.default_rng(seed), 1 << 13
    special = rng.choice(
        [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -3, 0.5, 1e-310, 1e-40], count
    )
    bits = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    turns = rng.integers(1, 600_000, count) * (np.longdouble(np.pi) / 2)
    sized = [rng.uniform(low, high, 4 * count) for low, high in scales]
    return np.concatenate([x.astype(dtype) for x in (special, bits, turns, *sized)])


LATE = {
    "exp": (te.exp, np.exp, [(-760, 720), (-1, 1)]),
    "log": (te.log, np.log, [(0, 1e9), (0.5, 2), (0.999, 1.001)]),
    "sin": (te.sin, np.sin, [(-2e6, 2e6), (-7, 7), (-1e-3, 1e-3)]),
    "cos": (te.cos, np.cos, [(-2e6, 2e6), (-7, 7)]),
    "rsqrt": (te.rsqrt, lambda x: 1 / np.sqrt(x), [(0, 9)]),
    "cube": (lambda x: te.power(x, tvm.tirx.const(3, x.dtype)), lambda x: x**3, [(-9, 9)]),
    "power": (te.power, np.power, [(0, 1e30), (0.6, 1.5), (0, 9)], [(-9, 9), (-9, 9), (-50, 50)]),
}


@pytest.mark.parametrize("has_fma", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LATE)
def test_the_late_ones_are_within_4_ulp_for_any_argument(name, dtype, has_fma, target):
    ours, exactly, *scales = LATE[name]
    with np.errstate(all="ignore"):
        arrays = [arguments(dtype, seed, own) for seed, own in enumerate(scales)]
        exact = exactly(*(array.astype(np.longdouble) for array in arrays))
        rounded = exact.astype(dtype)
    actual = late(ours, dtype, target if has_fma else tvm.target.Target("llvm"), *arrays)
    finite, zero = np.isfinite(rounded), rounded == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_whole_power_is_exact_and_no_lane_depends_on_another(dtype, target):
    bases, powers = (x.ravel().astype(dtype) for x in np.mgrid[1:9, 0:8])
    np.testing.assert_array_equal(late(te.power, dtype, target, bases, powers), bases**powers)
    angles = np.linspace(0, 99, 4096).astype(dtype)
    spoilt = np.where(np.arange(4096) % 8, angles, np.array(1e30, dtype))
    results = [late(te.sin, dtype, target, x).reshape(-1, 8)[:, 1:] for x in (angles, spoilt)]
    np.testing.assert_array_equal(*results)
