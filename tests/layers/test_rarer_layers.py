"""Layers off the usual path: that they are right, and become kernels that are fast."""

import numpy as np
import onnxruntime
import pytest
from model_fixtures import parsed
from onnx.helper import make_node as node

from tvm_droplet.tuner.reading import read_workload


@pytest.fixture
def tasks_of(target, compile_and_compare):
    def run(model):
        compile_and_compare(model)
        return read_workload(model, target).tasks

    return run


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ([1, 9, 7], (9, 1, 16), {"strides": [4]}),
        ([2, 4, 6], (4, 5, 7), {"strides": [3], "pads": [2, 4], "output_padding": [2]}),
        ([1, 6, 5, 4], (6, 2, 2, 3), {"strides": [3, 2], "dilations": [2, 2], "group": 3}),
        ([1, 3, 3, 2, 4], (3, 8, 2, 3, 1), {"strides": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_transposed_convolutions(image, filters, attributes, make_model, compile_and_compare):
    nodes = [node("ConvTranspose", ["x", "w", "bias"], ["y"], **attributes)]
    constants = {"w": filters, "bias": (filters[1] * attributes.get("group", 1),)}
    compile_and_compare(make_model(nodes, {"x": image}, constants))


def test_a_transposed_convolution_multiplies_no_zeros(make_model, target):
    nodes = [node("ConvTranspose", ["x", "w"], ["y"], strides=[8])]
    workload = read_workload(make_model(nodes, {"x": [1, 32, 100]}, {"w": (32, 8, 16)}), target)
    needed = 2 * 100 * 32 * 8 * 16
    assert needed <= sum(task.flop * task.calls for task in workload.tasks) < 1.1 * needed


def test_three_dimensions_and_einsum_use_the_templates(tasks_of):
    model = parsed(
        """(float[1, 3, 5, 6, 7] x, float[2, 9, 3, 16] q, float[2, 11, 3, 16] k)
        => (float[] y, float[] scores, float[] trace) {
            y = Conv<pads = [1, 0, 1, 1, 1, 0], strides = [1, 2, 1]>(x, w)
            scores = Einsum<equation = "bqhd,bkhd->bhqk">(q, k)
            trace = Einsum<equation = "...ii,...j">(square, rows)
        }""",
        w=(16, 3, 3, 2, 3),
        square=(3, 4, 4),
        rows=(3, 5),
    )
    names = " ".join(task.name for task in tasks_of(model))
    assert "conv3d" in names and "matmul" in names and "einsum" not in names


@pytest.mark.parametrize("k", [1, 40, 3000])
def test_top_k_selects_the_first_of_equals(k, make_model, compile_library):
    top, outputs = node("TopK", ["x", "k"], ["y", "at"]), {"y": "float32", "at": "int64"}
    library = compile_library(make_model([top], {"x": [3, 3000]}, {"k": [k]}, outputs=outputs))
    ties = np.random.default_rng(0).integers(0, 99, 3000)
    x = np.float32([ties, np.arange(3000), -np.arange(3000)])
    order = np.argsort(-x, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(library(x), [np.take_along_axis(x, order, 1), order])


def test_roi_align_scales_its_boxes_and_takes_those_that_leave_the_image(compile_library):
    model = parsed(
        """(float[2, 19, 12, 10] x, float[3, 4] boxes, int64[3] images) => (float[] y, float[] z) {
            y = RoiAlign<output_height = 3, spatial_scale = 0.25>(x, boxes, images)
            z = RoiAlign<sampling_ratio = 2, spatial_scale = 0.5,
                coordinate_transformation_mode = "output_half_pixel">(x, boxes, images)
        }"""
    )
    feeds = {
        "x": np.random.default_rng(0).random((2, 19, 12, 10), "float32"),
        "boxes": np.float32([[3, 5, 30, 41], [-9, -9, 70, 8], [7, 7, 7.5, 7]]),
        "images": np.int64([1, 0, 1]),
    }
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(compile_library(model).run(feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_instance_norm_of_a_large_image_after_a_mirrored_convolution(compile_and_compare):
    model = parsed(
        """(float[1, 3, 224, 224] x) => (float[] y) {
            wide = Pad<mode = "reflect">(x, pads)  a = Conv(wide, w)
            y = InstanceNormalization(a, scale, bias)
        }""",
        **{"pads": [0, 0, 1, 1] * 2, "w": (8, 3, 3, 3), "scale": (8,), "bias": (8,)},
    )
    compile_and_compare(model)
