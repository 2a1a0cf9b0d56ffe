"""Small ONNX graphs, and the way from one to a loaded library."""

import logging

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tvm_droplet.runtime.loading import load
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.verify.inputs import draw_inputs


def _value(name, description):
    shape, dtype = description if isinstance(description, tuple) else (description, "float32")
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [_value(nodes[-1].output[0], None)])


def body(nodes, inputs, outputs):
    """Of a loop. Both are dictionaries of types, by name. Only floats may be other than scalars."""
    ends = (
        [_value(n, (None if t == "float32" else [], t)) for n, t in e.items()]
        for e in (inputs, outputs)
    )
    return helper.make_graph(nodes, "body", *ends)


def parsed(text, **constants):
    """A constant given as a tuple is random, and one given as a list is int64."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]> small ' + text)
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.normal(0, 0.2, value).astype("float32") if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def _make_model(nodes, inputs, constants=None, *, outputs=None, opset=17):
    """A tensor is a list of sizes or (sizes, dtype). A constant given as a tuple is random."""
    generator = np.random.default_rng(1)
    arrays = {
        name: generator.standard_normal(value, "float32") if isinstance(value, tuple) else value
        for name, value in (constants or {}).items()
    }
    graph = helper.make_graph(
        nodes,
        "small",
        [_value(name, description) for name, description in inputs.items()],
        [_value(name, (None, dtype)) for name, dtype in (outputs or {"y": "float32"}).items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
    )
    versions = {node.domain: 1 for node in nodes} | {"": opset}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.fixture(scope="session")
def make_model():
    return _make_model


@pytest.fixture(scope="session")
def residual_model():
    """Two padded convolutions with batch norm, a shortcut, pooling and a classifier."""
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "w1"], ["a"], pads=[1] * 4),
        node("BatchNormalization", ["a", "scale", "bias", "mean", "variance"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Conv", ["c", "w2", "bias"], ["d"], pads=[1] * 4),
        node("Sum", ["d", "c"], ["e"]),
        node("Relu", ["e"], ["f"]),
        node("MaxPool", ["f"], ["g"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("GlobalAveragePool", ["g"], ["h"]),
        node("Flatten", ["h"], ["i"]),
        node("Gemm", ["i", "w3"], ["y"], transB=1),
    ]
    constants = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (8, 16)}
    constants |= {"scale": (16,), "bias": (16,), "mean": (16,)}
    constants["variance"] = np.linspace(0.5, 2, 16, dtype="float32")
    return _make_model(nodes, {"image": [1, 3, 12, 12]}, constants)


@pytest.fixture(scope="session")
def residual(residual_model, target):
    return read_workload(residual_model, target)


@pytest.fixture(scope="session")
def assert_agrees():
    """Compare a library with ONNX Runtime, on inputs that no earlier check has seen."""

    def check(library, model, workload):
        inputs = draw_inputs(workload.model.inputs, {}, seed=99)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
        expected = onnxruntime.InferenceSession(source).run(None, inputs)
        for ours, theirs in zip(library.run(inputs), expected, strict=True):
            tolerance = 1e-2 if theirs.dtype == "float16" else 1e-4
            scale = np.abs(theirs.astype("float64")).max(initial=0)
            np.testing.assert_allclose(ours, theirs, atol=tolerance * scale, strict=True)

    return check


@pytest.fixture
def compile_library(target, tmp_path):
    def run(model, **options):
        path = tmp_path / "model.so"
        export(read_workload(model, target, **options), None, TargetMachine(target), path, {})
        return load(path)

    return run


@pytest.fixture
def compile_and_compare(target, tmp_path, assert_agrees, caplog):
    def run(model, *, falls_back=False, **options):
        workload = read_workload(model, target, **options)
        assert ("the model keeps" in caplog.text) == falls_back, caplog.text
        export(workload, None, TargetMachine(target), tmp_path / "model.so", {})
        library = load(tmp_path / "model.so")
        assert_agrees(library, model, workload)
        return library

    return run


def assert_equal_at(library, path, model, *points):
    (signature,) = read_metadata(path).functions
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for point in points:
        sizes = dict(zip((x.name for x in signature.dimensions), point, strict=True))
        inputs = draw_inputs(signature.at(sizes).inputs, {}, seed=7)
        for ours, theirs in zip(library.run(inputs), session.run(None, inputs), strict=True):
            scale = np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * scale, strict=True)


@pytest.fixture
def compare(target, tmp_path, caplog):
    """Compile for ranges, and compare with ONNX Runtime at some sizes."""

    def run(model, shapes, *points, typical=None):
        with caplog.at_level(logging.WARNING):
            workload = read_workload(model, target, shapes=shapes, typical=typical)
        assert not caplog.text  # it has kept its fastest form
        export(workload, None, TargetMachine(target), path := tmp_path / "model.so", {})
        assert_equal_at(load(path), path, model, *points)
        return workload

    return run
