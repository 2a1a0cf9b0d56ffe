"""Maxima and minima of rows and windows that hold NaN, or nothing but an infinity."""

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import make_node

from tvm_droplet.tuner.reading import read_workload

LOWEST = np.finfo("float32").min


def test_a_nan_at_any_place_of_a_row(make_model, compile_and_compare):
    """Along rows there are partial results in the lanes, and along columns whole vectors."""
    exact = {"ReduceMax": np.max, "ReduceMin": np.min}
    cases = [(name, axis) for name in exact for axis in (2, 3)]
    nodes = [make_node(name, ["x"], [f"{name} {axis}"], axes=[axis]) for name, axis in cases]
    nodes += [make_node("GlobalMaxPool", ["x"], ["pooled"])]
    outputs = {node.output[0]: "float32" for node in nodes}
    library = compile_and_compare(make_model(nodes, {"x": [1, 5, 64, 64]}, outputs=outputs))
    x = np.random.default_rng(0).standard_normal((1, 5, 64, 64), "float32")
    np.fill_diagonal(x[0, 0], np.nan)
    x[0, 1], x[0, 2], x[0, 3], x[0, 3, 5] = -np.inf, np.inf, -np.inf, LOWEST
    *reduced, pooled = library(x)
    for (name, axis), ours in zip(cases, reduced, strict=True):
        np.testing.assert_array_equal(ours, exact[name](x, axis, keepdims=True), name)
    np.testing.assert_array_equal(pooled, x.max((2, 3), keepdims=True))


def test_the_place_of_an_extreme_beside_a_nan(make_model, compile_and_compare):
    nodes = [make_node(name, ["x"], [name], axis=1) for name in ("ArgMax", "ArgMin")]
    model = make_model(nodes, {"x": [64, 64]}, outputs={"ArgMax": "int64", "ArgMin": "int64"})
    x = np.random.default_rng(0).standard_normal((64, 64), "float32")
    np.fill_diagonal(x, np.nan)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(compile_and_compare(model)(x), expected)


def windows_of(x, size, stride, pad):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=-np.inf)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def pool(source, name, size, stride, pad, *indices):
    geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    return make_node("MaxPool", [source], [name, *indices], **geometry)


def image_with_holes(channels, dtype):
    x = np.random.default_rng(0).standard_normal((1, channels, 12, 12)).astype(dtype)
    x[:, :, :5, :5] = -np.inf
    x[:, :, 6, 7] = x[:, :, 11, 0] = np.nan
    return x


GEOMETRIES = [(3, 2, 1), (3, 1, 1), (2, 2, 0), (5, 1, 2)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_pooling_as_tvm_writes_it(dtype, make_model, compile_and_compare):
    nodes = [pool("x", "y", 3, 2, 1, "places")]
    model = make_model(
        nodes, {"x": ([1, 1, 12, 12], dtype)}, outputs={"y": dtype, "places": "int64"}
    )
    x = image_with_holes(1, dtype)
    y, places = compile_and_compare(model)(x)
    np.testing.assert_array_equal(y, windows_of(x, 3, 2, 1).max((4, 5)))
    np.testing.assert_array_equal(x.ravel()[places], y)


def test_pooling_by_the_template(make_model, compile_and_compare, target):
    nodes = [pool("image", f"y{i}", *geometry) for i, geometry in enumerate(GEOMETRIES)]
    outputs = {node.output[0]: "float32" for node in nodes}
    nodes.insert(0, make_node("Conv", ["x", "ones"], ["image"], group=20))  # for channels last
    constants = {"ones": np.ones((20, 1, 1, 1), "float32")}
    model = make_model(nodes, {"x": [1, 20, 12, 12]}, constants, outputs=outputs)
    kernels = read_workload(model, target).model.mod.functions_items()
    pools = [func for name, func in kernels if "max_pool" in name.name_hint]
    assert pools and all('"window"' in func.script() for func in pools)
    x = image_with_holes(20, "float32")
    for geometry, ours in zip(GEOMETRIES, compile_and_compare(model)(x), strict=True):
        np.testing.assert_array_equal(ours, windows_of(x, *geometry).max((4, 5)), str(geometry))
