"""Winograd's convolution: where it is used, and that it gives the convolution's results."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import make_node as node
from support import run_kernel
from tvm import tirx
from tvm.s_tir import Schedule

from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.frontend.onnx import read
from tvm_droplet.graph.relax_graph import call_counts
from tvm_droplet.layers import context, winograd
from tvm_droplet.layers.catalogue import layer_of
from tvm_droplet.layers.settings import note_settings
from tvm_droplet.program.finishing import finished
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.verify.unscheduled import UnscheduledKernel


def convolution(make_model, image, filters, window=3, **attributes):
    weights = (filters, image[1] // attributes.get("group", 1), window, window)
    conv = node("Conv", ["x", "w"], ["y"], **attributes)
    return make_model([conv], {"x": image}, {"w": weights})


def uses_winograd(workload):
    return any(name.startswith("winograd") for name in call_counts(workload.model.mod))


@pytest.mark.parametrize(
    ("image", "filters", "pads", "entries"),
    [
        ([1, 32, 16, 16], 32, [1, 1, 1, 1], 36),
        ([3, 80, 13, 18], 96, [2, 0, 0, 1], 36),
        ([1, 512, 9, 9], 512, [0, 0, 0, 0], 16),
    ],
)
def test_any_batch_padding_and_ragged_edge(
    image, filters, pads, entries, make_model, target, compile_and_compare
):
    model = convolution(make_model, image, filters, pads=pads)
    (task,) = read_workload(model, target).tasks
    assert task.name == "winograd_1"
    assert task.mod["main"].params[1].shape[0] == entries
    compile_and_compare(model)


def test_the_epilogue_joins_the_last_transform(make_model, target, compile_and_compare):
    nodes = [
        node("Conv", ["x", "w", "bias"], ["a"], pads=[1] * 4),
        node("Add", ["a", "x"], ["b"]),
        node("Sigmoid", ["b"], ["c"]),
        node("Mul", ["b", "c"], ["y"]),
    ]
    model = make_model(nodes, {"x": [1, 32, 15, 15]}, {"w": (32, 32, 3, 3), "bias": (32,)})
    (task,) = read_workload(model, target).tasks
    assert task.name == "winograd_add_add_tir_sigmoid_multiply_1"
    compile_and_compare(model)


@pytest.mark.parametrize("squash", ["Tanh", "Sigmoid", "HardSigmoid"])
def test_a_right_kernel_passes_whatever_squashes_its_sums(squash, make_model, target):
    nodes = [node("Conv", ["x", "w"], ["a"], pads=[1] * 4), node(squash, ["a"], ["y"])]
    model = make_model(nodes, {"x": [1, 64, 24, 24]}, {"w": (64, 64, 3, 3)})
    (task,) = read_workload(model, target).tasks
    assert task.name.startswith("winograd")
    reference = UnscheduledKernel(task.mod).reference({})
    *inputs, _ = reference.inputs.values()
    template = layer_of(task.func, Cpu.of(target))
    scheduled = note_settings(Schedule(task.mod), template, template.default).mod
    output = run_kernel(finished(scheduled, target), target, *inputs)
    assert reference.mismatch([output]) is None
    assert np.mean(abs(abs(output) - 0.5) < 0.49) > 0.5  # or the check would see only the bounds


@pytest.mark.parametrize(
    ("image", "options"),
    [
        ([1, 32, 32, 32], {"strides": [2, 2]}),
        ([1, 32, 32, 32], {"dilations": [2, 2]}),
        ([1, 32, 32, 32], {"group": 2}),
        ([1, 32, 16, 16], {"window": 5}),
        ([1, 35, 16, 16], {}),
        ([1, 32, 4, 4], {}),
    ],
)
def test_other_convolutions_stay_direct(image, options, make_model, target):
    assert not uses_winograd(read_workload(convolution(make_model, image, 32, **options), target))


def test_weights_do_not_grow_beyond_what_links(make_model, target, monkeypatch):
    nodes = [node("Conv", ["x", "v"], ["a"]), node("Conv", ["a", "w"], ["y"])]
    model = make_model(nodes, {"x": [1, 32, 20, 20]}, {"v": (32, 32, 3, 3), "w": (32, 32, 3, 3)})
    monkeypatch.setattr(context, "_MOST_WEIGHT_BYTES", 32 * 32 * 4 * (36 + 9))
    tasks = read_workload(model, target).tasks
    assert [task.name for task in tasks] == ["winograd_1", "conv2d_1"]


def direct(x, weights, pads):
    """In float64."""
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwyx,fcyx->nfhw", sliding_window_view(x, (3, 3), (2, 3)), weights)


@pytest.mark.parametrize(
    ("image", "pads", "shapes"),
    [
        ([2, 32, 13, 18], [1, 1, 1, 1], None),
        ([1, 256, 7, 9], [2, 0, 0, 1], None),
        ([2, 32, 14, 23], [1, 1, 1, 1], {"x": "2x32x14x8..40"}),
    ],
)
def test_each_output_depends_on_its_own_window_alone(
    image, pads, shapes, make_model, target, tmp_path
):
    rng, channels = np.random.default_rng(0), image[1]
    weights = rng.standard_normal((channels, channels, 3, 3), "float32")
    weights[:, 5, 1] = 0  # as pruning leaves them
    conv = node("Conv", ["x", "w"], ["y"], pads=pads)
    model = make_model([conv], {"x": [*image[:3], "w"] if shapes else image}, {"w": weights})
    workload = read_workload(model, target, shapes=shapes)
    assert uses_winograd(workload)
    export(workload, None, TargetMachine(target), tmp_path / "model.so", {})
    library = load(tmp_path / "model.so")
    for odd in (np.nan, np.inf, 1e20, -9999, 300, 30, 0):
        x = rng.standard_normal(image, "float32")
        x[0, :, 0, 0] = x[0, 5, 3, 4] = x[-1, 7, -1, -1] = x[-1, :, 4, 7] = odd
        if odd == 0:
            x[0, :, 1:6, 2:7] = 0
        ours, right = library(x), direct(x, weights, pads)
        finite = np.isfinite(right)
        np.testing.assert_array_equal(ours[~finite], right[~finite])
        scale = np.sqrt(direct(x.astype("float64") ** 2, weights != 0, pads))
        assert (abs(ours[finite] - right[finite]) <= 1e-3 * scale[finite]).all(), odd


def test_an_ordinary_image_needs_no_direct_square(make_model, compile_library, monkeypatch):
    """Its border and its ragged edge are zeros, and an activation has left many more."""
    right = winograd.direct_square

    def marked(code, *arguments):
        sums = right(code, *arguments)
        code.store(sums, (0, 0, 0), tirx.const(np.nan, "float32"))
        return sums

    nodes = [node("Relu", ["x"], ["a"]), node("Conv", ["a", "w"], ["y"], pads=[1] * 4)]
    model = make_model(nodes, {"x": [1, 16, 29, 30]}, {"w": (64, 16, 3, 3)})
    monkeypatch.setattr(winograd, "direct_square", marked)
    monkeypatch.setattr(read, "probes_for", lambda graph: ())
    library, x = compile_library(model), np.random.default_rng(0).normal(size=(1, 16, 29, 30))
    assert np.isfinite(library(x.astype("float32"))).all()
    x[0, 0, 9, 9] = 1e4
    assert np.isnan(library(x.astype("float32"))).any()


@pytest.mark.parametrize(("error", "why"), [(1e-4, "with large values"), (1e-6, "would leave out")])
def test_a_model_that_magnifies_its_rounding_gets_the_direct_form(
    error, why, make_model, target, caplog, monkeypatch
):
    """The smaller error is as large as what the last bits do, and the direct form has less."""
    pack, rng = winograd.transformed_weights, np.random.default_rng(0)

    def coarsely(weights, *arguments):
        return pack(weights * rng.normal(1, error, weights.shape).astype("float32"), *arguments)

    monkeypatch.setattr(winograd, "transformed_weights", coarsely)
    nodes = [node("Conv", ["x", "w"], ["a"], pads=[1] * 4), node("Sin", ["a"], ["y"])]
    weights = rng.standard_normal((32, 32, 3, 3), "float32") / 16
    model = make_model(nodes, {"x": [1, 32, 16, 16]}, {"w": weights})
    assert not uses_winograd(read_workload(model, target))
    assert "keeps its slower convolutions" in caplog.text and why in caplog.text
