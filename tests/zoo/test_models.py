"""The built-in models."""

import subprocess
import sys

import numpy as np
import pytest

from tvm_droplet.frontend.onnx.sessions import reference_outputs
from tvm_droplet.zoo.models import MODELS

# The other three have hundreds of megabytes of weights, drawn by the same rules.
SMALLER = sorted(set(MODELS) - {"alexnet", "vgg19", "zfnet512"})


@pytest.mark.parametrize("name", SMALLER)
def test_the_output_is_in_range_and_depends_on_the_image(name):
    model = MODELS[name]()
    (image,) = model.graph.input
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")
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
