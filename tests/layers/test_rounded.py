"""Layers in narrower arithmetic, against the same in float32."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from model_fixtures import parsed
from tvm.s_tir import Schedule

from tvm_droplet.compiler.lowering import lower
from tvm_droplet.compiler.mixing import Mixer
from tvm_droplet.cpu.arithmetics import ARITHMETICS
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.graph.relax_graph import kernels
from tvm_droplet.layers.catalogue import is_rounded, layer_of
from tvm_droplet.layers.settings import note_settings
from tvm_droplet.program.finishing import finished
from tvm_droplet.tuner.examples import examples_for
from tvm_droplet.tuner.mixture_trials import MixtureTrials
from tvm_droplet.tuner.model_build import Built
from tvm_droplet.verify.allowed_error import relative_error
from tvm_droplet.verify.inputs import draw_inputs
from tvm_droplet.verify.unscheduled import UnscheduledKernel

CPUS = {
    "haswell": {"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"},
    "cascadelake": {"mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"},
    "neoverse": {"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"},
}
# The first axis of each is the batch. No size is a whole number of vectors, groups or runs.
MODELS = {
    "matmul": parsed(
        "(float[2, 7, 531] x) => (float[] y) { a = MatMul(x, w) y = Add(a, b) }",
        w=(531, 45),
        b=np.zeros(45, "float32"),
    ),
    "conv": parsed(
        "(float[2, 7, 9, 11] x) => (float[] y)"
        "{ y = Conv<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, w) }",
        w=(20, 7, 2, 3),
    ),
    "planar": parsed("(float[2, 3, 9, 11] x) => (float[] y) { y = Conv(x, w) }", w=(20, 3, 3, 5)),
    "winograd": parsed(
        "(float[2, 64, 14, 15] x) => (float[] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
        w=(64, 64, 3, 3),
    ),
    "separable": parsed(
        "(float[2, 21, 20, 19] x) => (float[] y) { a = Conv<group = 21>(x, v) y = Conv(a, w) }",
        v=(21, 1, 3, 3),
        w=(28, 21, 1, 1),
    ),
    "attention": parsed(
        "(float[2, 3, 29, 11] x, float[2, 3, 11, 45] k, float[2, 3, 45, 27] v) => (float[] y)"
        "{ a = MatMul(x, k) b = Softmax(a) y = MatMul(b, v) }"
    ),
}
#: The least and the most error on normal values. So it is rounded, and no more than it must be.
ERRORS = {"int16": (2e-6, 1e-3), "int8": (1e-3, 2e-2)}
CASES = [
    *((name, "int16", "haswell") for name in MODELS),
    *((name, "int8", "cascadelake") for name in MODELS if name != "attention"),
    ("matmul", "int16", "cascadelake"),
    ("winograd", "int16 direct", "cascadelake"),
    ("matmul", "int8", "neoverse"),
    ("matmul", "int16 weights", "neoverse"),
    ("matmul", "int8 weights", "haswell"),
]


def target_for(cpu):
    return tvm.target.Target({"kind": "llvm", "num-cores": 2, **CPUS[cpu]})


def lowered(model, target, shapes=None):
    """Without the probes, which the float layers' own tests have."""
    return lower(replace(read_onnx(model, shapes or {}, {}), probes=lambda _: ()), target)


def both(name, arithmetic, cpu):
    """Written for that CPU, and compiled for this one if it must be."""
    mixer = Mixer(lowered(MODELS[name], target := target_for(cpu)), Cpu.of(target))
    mixer.add(ARITHMETICS[arithmetic], {})
    mixed = mixer.mixed(dict.fromkeys(mixer.offers, arithmetic))
    return Built.of(mixer.exact, None, target), Built.of(mixed, None, target)


@pytest.mark.parametrize(("name", "arithmetic", "cpu"), CASES)
def test_its_error_is_small_and_stays_in_its_sample(name, arithmetic, cpu):
    exact, rounded = both(name, arithmetic, cpu)
    inputs, (least, most) = draw_inputs(exact.model.inputs, {}), ERRORS[arithmetic.split()[0]]
    rounded.clock.engine.poison(True)
    (plain,) = rounded.run(inputs)
    assert least < relative_error(plain, *exact.run(inputs)) < most
    for odd in np.nan, np.inf, 1e25:
        disturbed = inputs | {"x": inputs["x"].copy()}
        disturbed["x"][0].flat[disturbed["x"][0].size // 2] = odd
        (ours,), (theirs,) = rounded.run(disturbed), exact.run(disturbed)
        np.testing.assert_array_equal(ours[1], plain[1])
        assert not np.isfinite(ours[~np.isfinite(theirs)]).any()
        assert np.isfinite(ours).all() == np.isfinite(odd)


@pytest.mark.parametrize(("arithmetic", "cpu"), [("int16", "haswell"), ("int8", "cascadelake")])
def test_rows_of_any_size_and_sign(arithmetic, cpu):
    exact, rounded = both("matmul", arithmetic, cpu)
    x, weights = (
        np.random.default_rng(0).standard_normal((14, 531), "float32"),
        np.float32(np.frombuffer(MODELS["matmul"].graph.initializer[0].raw_data, "float32")),
    )
    x[:6] *= np.float32([1e-27, 1e-20, 1e-10, 1e10, 1e20, 1e28])[:, None]
    x[6], x[7], x[8], x[9] = 0, abs(x[7]) + 1, -abs(x[8]), np.eye(531)[5]
    x[10], x[11] = weights[::45], -weights[::45]  # the largest sums that there can be
    x[12, 3], x[13, 300] = np.inf, -np.inf
    (ours,), (theirs,) = (side.run({"x": x.reshape(2, 7, -1)}) for side in (rounded, exact))
    ours, theirs = ours.reshape(14, -1), theirs.reshape(14, -1)
    assert max(map(relative_error, ours[:12], theirs[:12])) < ERRORS[arithmetic][1]
    is_infinite = np.isinf(ours[12:])  # a weight that is rounded to zero gives NaN
    assert is_infinite.mean() > 0.9
    np.testing.assert_array_equal(ours[12:][is_infinite], theirs[12:][is_infinite])


@pytest.mark.parametrize(
    ("name", "arithmetic"), [("matmul", "int8"), ("winograd", "int16"), ("attention", "int16")]
)
def test_all_settings_round_alike(name, arithmetic, target):
    model = both(name, arithmetic, "cascadelake")[1].model
    (func,) = filter(is_rounded, kernels(model.mod).values())
    kernel = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    reference = UnscheduledKernel(kernel).reference({})
    layer, rng = layer_of(func, Cpu.of(target_for("cascadelake"))), np.random.default_rng(0)
    for shared in "rows", "columns":
        settings = {key: x[rng.integers(len(x))] for key, x in layer.options.items()}
        scheduled = note_settings(Schedule(kernel), layer, settings | {"shared": shared}).mod
        tensors = list(map(tvm.runtime.tensor, reference.inputs.values()))
        tvm.tirx.build(finished(scheduled, target), target)(*tensors)
        assert reference.mismatch([tensors[-1].numpy()]) is None, settings


def test_examples_help_a_layer_to_bear_bytes():
    """One loud channel with small weights, beside channels that are far from zero."""
    rng, target = np.random.default_rng(0), target_for("cascadelake")
    sizes = np.where(np.arange(64) == 9, 200, 1).astype("float32")
    weights = rng.standard_normal((64, 32), "float32") / sizes[:, None]
    model = lowered(
        parsed("(float[8, 64] x) => (float[] y) { y = MatMul(x, w) }", w=weights), target
    )
    feeds = [{"x": (rng.standard_normal((8, 64), "float32") + 2) * sizes} for _ in range(4)]
    exact, errors = Built.of(model, None, target), []
    for is_informed in False, True:
        trials = MixtureTrials(exact, examples_for(model, feeds), None, target)
        if not is_informed:
            trials.mixer.add(ARITHMETICS["int8"], {})
        built = trials.built(dict.fromkeys(trials.mixer.offers, "int8"))
        errors.append(relative_error(*built.run(feeds[1]), *exact.run(feeds[1])))
    assert errors[1] < errors[0] / 4


def test_no_offer_for_weights_that_are_not_finite_or_sums_that_are_floored():
    odd = np.random.default_rng(0).standard_normal((32, 32), "float32")
    odd[3, 4] = np.inf
    model = parsed(
        "(float[4, 32] x) => (float[] y, float[] z)"
        "{ y = MatMul(x, v) a = MatMul(x, w) z = Floor(a) }",
        v=odd,
        w=np.eye(32, dtype="float32"),
    )
    mixer = Mixer(lowered(model, target := target_for("haswell")), Cpu.of(target))
    mixer.add(ARITHMETICS["int16"], {})
    mixed = mixer.mixed(dict.fromkeys(mixer.offers, "int16"))
    assert mixer.offers and not any(map(is_rounded, kernels(mixed.mod).values()))
