"""Norms and means are exact for any data, at any size."""

import numpy as np
import pytest
from onnx.helper import make_node as node


def awkward(shape):
    """Each channel is hard in another way."""
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    x[:, 0, 0, 0] = -9999
    x[:, 1, -1, 3] = 1e7
    x[:, 2] += 10_000
    x[:, 3] = 0.1
    return x


def normalised(x, axes, *, centre=True):
    x = x.astype("float64")
    x = x - x.mean(axes, keepdims=True) * centre
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize("side", [24, 384])
def test_norms_and_means(side, make_model, compile_library):
    """The convolution puts the channels last, where a sum has no partial sums in its lanes."""
    nodes = [
        node("Conv", ["x", "same"], ["image"]),
        node("InstanceNormalization", ["image", "ones", "zeros"], ["instance"]),
        node("GroupNormalization", ["x", "ones", "zeros"], ["group"], num_groups=8),
        node("LayerNormalization", ["x", "plane"], ["layer"], axis=2),
        node("RMSNormalization", ["x", "plane"], ["rms"], axis=2),
        node("GlobalAveragePool", ["image"], ["mean"]),
    ]
    constants = {"same": np.eye(8, dtype="f")[:, :, None, None], "plane": np.ones([side] * 2, "f")}
    constants |= {"ones": np.ones(8, "f"), "zeros": np.zeros(8, "f")}
    outputs = dict.fromkeys(["instance", "group", "layer", "rms", "mean"], "float32")
    x = awkward((1, 8, side, side))
    model = make_model(nodes, {"x": list(x.shape)}, constants, outputs=outputs, opset=23)
    *norms, rms, mean = compile_library(model)(x)
    for norm in norms:
        np.testing.assert_allclose(norm, normalised(x, (2, 3)), rtol=2e-5, atol=2e-6)
    np.testing.assert_allclose(rms, normalised(x, (2, 3), centre=False), rtol=2e-5)
    np.testing.assert_allclose(mean, x.mean((2, 3), "float64", keepdims=True), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("keys", "shapes"), [(6000, None), (6007, None), (5003, "1..6000")])
def test_attention_over_many_keys_that_are_alike(keys, shapes, make_model, compile_library):
    """As in silence. Every term is then rounded the same way."""
    nodes = [
        node("MatMul", ["q", "k"], ["a"]),
        node("Softmax", ["a"], ["b"]),
        node("MatMul", ["b", "v"], ["y"]),
    ]
    length = "n" if shapes else keys
    inputs = {"q": [1, 1, 9, 4], "k": [1, 1, 4, length], "v": [1, 1, length, 16]}
    library = compile_library(make_model(nodes, inputs), shapes=shapes and {"n": shapes})
    row = np.random.default_rng(0).uniform(1, 2, 16).astype("float32")
    q, k = np.ones((1, 1, 9, 4), "float32"), np.ones((1, 1, 4, keys), "float32")
    result = library(q, k, np.tile(row, (1, 1, keys, 1)))
    np.testing.assert_allclose(result, np.tile(row, (1, 1, 9, 1)), rtol=6e-6)
