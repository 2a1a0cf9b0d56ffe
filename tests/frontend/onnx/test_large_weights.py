"""The float64 run and the nudged runs, of models whose weights are set aside in files."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.frontend.onnx.weights import embedded, set_aside

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), "float32")


@pytest.fixture
def model(make_model):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "b"], ["y"])]
    return make_model(nodes, {"x": [2, 64]}, {"b": WEIGHTS[0], "w": WEIGHTS})


def test_the_copy_is_light_and_has_the_same_weights(model):
    with set_aside(model) as light:
        assert light.ByteSize() < WEIGHTS.nbytes / 10
        assert embedded(light).graph.initializer[-1].raw_data == WEIGHTS.tobytes()


@pytest.mark.parametrize("form", ["in memory", "among the inputs", "in the file", "beside it"])
def test_they_give_the_models_outputs(form, model, tmp_path):
    source = model
    if form == "among the inputs":
        model.graph.input.append(
            helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [64, 64])
        )
    elif form != "in memory":
        onnx.save(model, source := tmp_path / "m.onnx", save_as_external_data=form == "beside it")
    reference = read_onnx(source, {}, {}).reference
    right = reference.inputs["x"].astype("float64") @ WEIGHTS + WEIGHTS[0]
    np.testing.assert_allclose(
        reference.run_exactly(reference.inputs)[0], right, atol=1e-12, rtol=0
    )
    (plain,), (nudged,), *_ = reference.run_nudged(reference.inputs)
    np.testing.assert_array_equal(plain, reference.outputs[0])
    assert 0 < abs(nudged - plain).max() < 1e-3


def test_a_float64_run_is_kept_for_equal_inputs_only(model):
    run, x = read_onnx(model, {}, {}).reference.run_exactly, WEIGHTS[:2]
    first = run({"x": x})
    assert run({"x": x.copy()}) is first
    np.testing.assert_allclose(run({"x": -x})[0] + first[0], [2 * WEIGHTS[0]] * 2, atol=1e-12)
