"""Winograd's convolution: where it is used, and that it gives the convolution's results."""

import numpy as np
import pytest
from onnx.helper import make_node as node
from support import run_kernel
from tvm.s_tir import Schedule

from tvm_droplet.compiler.finishing import finished
from tvm_droplet.compiler.layers import rules
from tvm_droplet.compiler.relax_graph import call_counts
from tvm_droplet.schedules.registers import vector_unit_of
from tvm_droplet.schedules.templates.catalogue import note_settings, template_of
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
    template = template_of(task.func, vector_unit_of(target))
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
    monkeypatch.setattr(rules, "_MOST_WEIGHT_BYTES", 32 * 32 * 4 * (36 + 9))
    tasks = read_workload(model, target).tasks
    assert [task.name for task in tasks] == ["winograd_1", "conv2d_1"]


def test_inputs_that_it_would_spoil_get_the_direct_form(make_model, target, caplog):
    nodes = [node("Conv", ["x", "w"], ["a"], pads=[1] * 4), node("Tanh", ["a"], ["y"])]
    model = make_model(nodes, {"x": [1, 32, 16, 16]}, {"w": (32, 32, 3, 3)})
    image = np.random.default_rng(0).standard_normal((1, 32, 16, 16), "float32") / 16
    assert uses_winograd(read_workload(model, target, inputs={"x": image}))
    image[0, 0, 5, 5] = 1e12
    assert not uses_winograd(read_workload(model, target, inputs={"x": image}))
    assert "keeps its slower convolutions" in caplog.text
