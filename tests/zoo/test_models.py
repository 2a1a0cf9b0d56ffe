"""The built-in models."""

import hashlib
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tvm_droplet.frontend.onnx.sessions import reference_outputs
from tvm_droplet.zoo.models import MODELS
from tvm_droplet.zoo.weights import Weights

# These have hundreds of megabytes of weights, or a deeper sibling that is drawn by the same rules.
LEFT_OUT = {"alexnet", "zfnet512", "densenet161", "densenet169", "resnet34", "resnet101"}
LEFT_OUT |= {f"vgg{depth}" for depth in (11, 13, 16, 19)}
# Parameters, and billions of multiply-adds, as torchvision 0.29 lists them.
PUBLISHED = {
    "densenet161": (28_681_000, 7.728),
    "densenet169": (14_149_480, 3.360),
    "densenet201": (20_013_928, 4.291),
    "inception_v3": (23_834_568, 5.713),  # without the auxiliary classifier's 3,326,696
    "mnasnet": (4_383_312, 0.314),
    "mobilenetv2": (3_504_872, 0.301),
    "resnet18": (11_689_512, 1.814),
    "resnet34": (21_797_672, 3.664),
    "resnet101": (44_549_160, 7.801),
    "resnet152": (60_192_808, 11.514),
    "vgg11": (132_863_336, 7.609),
    "vgg13": (133_047_848, 11.308),
    "vgg16": (138_357_544, 15.470),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_built_model_has_the_published_size(name, monkeypatch):
    # A first axis of length 0 keeps a weight's shape, and takes no memory.
    monkeypatch.setattr(Weights, "around", lambda *given: np.empty((0, *given[-1]), "float32"))
    model = MODELS[name]()
    for tensor in model.graph.initializer:
        del tensor.dims[:1]
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for value in (*graph.value_info, *graph.output):
        shapes[value.name] = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
    products = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    learned = [weight for node in products + norms for weight in node.input[1:3]]
    work = sum(math.prod([*shapes[n.output[0]], *shapes[n.input[1]][1:]]) for n in products)
    assert (sum(math.prod(shapes[w]) for w in learned), round(work / 1e9, 3)) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("name", "digest"), [("resnet18", "2789172db78e"), ("mobilenetv2", "28c76c7e8ba3")]
)
def test_a_released_model_keeps_its_graph_and_weights(name, digest):
    """Work directories hold its tasks."""
    assert hashlib.sha1(MODELS[name]().SerializeToString()).hexdigest().startswith(digest)


@pytest.mark.parametrize("name", sorted(set(MODELS) - LEFT_OUT))
def test_the_output_is_in_range_and_depends_on_the_image(name):
    model = MODELS[name]()
    (image,) = model.graph.input
    shape = [axis.dim_value for axis in image.type.tensor_type.shape.dim]
    pixels = np.random.default_rng(0).standard_normal(shape, "float32")
    first, second = (reference_outputs(model, {image.name: pixels * k})[0] for k in (1, 0.5))
    assert first.size == 1000
    assert np.abs(first).max() < 100
    assert np.count_nonzero(first) == 1000  # a saturated softmax would hide wrong scores
    assert not np.allclose(first, second, rtol=0.01)


def test_weights_are_the_same_every_time():
    assert MODELS["squeezenet"]() == MODELS["squeezenet"]()


def test_a_whole_model_compiles_to_the_right_results(compile_and_compare, caplog):
    assert list(compile_and_compare(MODELS["squeezenet"]())) == ["squeezenet"]
    assert "slower layout" not in caplog.text


def test_listing_models_and_loading_libraries_do_not_import_onnx():
    modules = ", ".join(
        f"tvm_droplet.{name}" for name in ("cli", "zoo.models", "runtime.loading", "tuner.export")
    )
    script = f"import sys, {modules}; print({{'onnx', 'onnxruntime'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
