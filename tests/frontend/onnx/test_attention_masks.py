"""Queries without keys, and keys and values that no query may see."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

import tvm_droplet

LOWEST = np.finfo("float32").min
# Up to 4 queries, the keys are read where they lie.
FEW_AND_MANY = pytest.mark.parametrize("queries", [4, 12], ids=["few", "many"])
# The nodes of a model take their inputs in other orders, for shared scores would not be fused.
ORDERS = ["q", "k", "v"], ["q", "v", "k"], ["k", "q", "v"]


@pytest.fixture
def compiled(tmp_path):
    def library(model):
        result = tvm_droplet.tune(model, trials=0, work_dir=tmp_path / "work", progress=False)
        assert any("attention" in task.name for task in result.tasks)
        result.export(tmp_path / "model.so")
        return tvm_droplet.load(tmp_path / "model.so")

    return library


def drawn(shapes, dtype="float32"):
    generator = np.random.default_rng(0)
    return {name: generator.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def model_for(make_model, nodes, feeds, constants=None, dtype="float32"):
    inputs = {name: (array.shape, array.dtype.name) for name, array in feeds.items()}
    outputs = {node.output[0]: dtype for node in nodes}
    return make_model(nodes, inputs, constants, outputs=outputs, opset=24)


def assert_as_onnx_runtime(results, model, feeds, tolerance=1e-5):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for output, ours, right in zip(model.graph.output, results, expected, strict=True):
        assert np.isfinite(right).all(), output.name
        np.testing.assert_allclose(ours, right, atol=tolerance, err_msg=output.name)


def grouped(name, order, *operands, **attributes):
    return make_node(
        "GroupQueryAttention",
        [*ORDERS[order], *operands],
        [name, f"{name} keys", f"{name} values"],
        domain="com.microsoft",
        num_heads=2,
        kv_num_heads=2,
        **attributes,
    )


@FEW_AND_MANY
def test_what_lies_beyond_a_length_does_not_matter(queries, make_model, compiled):
    nodes = [
        make_node(
            "Attention",
            [*ORDERS[causal], "", "", "", "n"],
            [f"y{causal}"],
            is_causal=causal,
        )
        for causal in (0, 1)
    ]
    feeds = drawn({"q": (3, 2, queries, 8), "k": (3, 2, 20, 8), "v": (3, 2, 20, 8)})
    feeds["n"] = np.array([10, 3, 0])
    model = model_for(make_model, nodes, feeds)
    library, beyond = compiled(model), np.arange(20) >= feeds["n"][:, None]
    for junk in np.nan, np.inf:
        spoilt = {x: np.where(beyond[:, None, :, None], np.float32(junk), feeds[x]) for x in "kv"}
        assert_as_onnx_runtime(library.run(feeds | spoilt), model, feeds)


@FEW_AND_MANY
def test_a_short_prompt_and_its_padding(queries, make_model, compiled):
    """A window leaves the last queries without keys."""
    operands = "", "", "last", "total"
    nodes = [
        grouped("whole", 0, *operands),
        grouped("window", 1, *operands, local_window_size=2),
    ]
    feeds = drawn(dict.fromkeys("qkv", (2, queries, 16))) | {"last": np.int32([1, queries - 1])}
    model = model_for(make_model, nodes, feeds, {"total": np.int32(queries)})
    library = compiled(model)
    feeds["k"][0, 2:], feeds["v"][0, 2:] = np.nan, np.inf
    assert_as_onnx_runtime(library.run(feeds), model, feeds)


def test_keys_before_the_window_and_after_the_end_of_a_cache(make_model, compiled):
    nodes = [grouped("y", 0, "pk", "pv", "last", "total", local_window_size=2)]
    feeds = drawn(dict.fromkeys("qkv", (1, 1, 16)) | dict.fromkeys(["pk", "pv"], (1, 2, 8, 8)))
    feeds["last"] = np.int32([4])
    model = model_for(make_model, nodes, feeds, {"total": np.int32(5)})
    library = compiled(model)
    feeds["pk"][:, :, :3] = feeds["pk"][:, :, 5:] = feeds["pv"][:, :, 5:] = np.nan
    assert_as_onnx_runtime(library.run(feeds), model, feeds)


@pytest.mark.parametrize(("queries", "dtype"), [(6, "float32"), (12, "float32"), (6, "float16")])
def test_a_query_that_the_lowest_float_masks_gives_zeros(queries, dtype, make_model, compiled):
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    nodes = [
        make_node(
            "Attention",
            [*ORDERS[causal], "mask"],
            [f"y{causal}"],
            is_causal=causal,
            **heads,
        )
        for causal in (0, 1)
    ]
    if dtype == "float32":  # in float16 it only adds such a mask
        nodes.append(grouped("grouped", 2, "", "", "last", "total", "", "", "", "mask"))
    feeds = drawn(dict.fromkeys("qkv", (1, queries, 16)), dtype)
    feeds["mask"] = mask = np.zeros((1, 1, queries, queries), dtype)
    feeds["last"] = np.int32([queries - 1])
    model = model_for(make_model, nodes, feeds, {"total": np.int32(queries)}, dtype)
    library = compiled(model)
    mask[..., :2] = mask[..., 3, :] = np.finfo(dtype).min
    mask[..., 3, 1] = mask[..., 4, :] = -np.inf
    results = library.run(feeds)
    assert not any(result[0, 3:5].any() for result in results)
    assert_as_onnx_runtime(results, model, feeds, 1e-5 if dtype == "float32" else 5e-3)


@FEW_AND_MANY
def test_one_direction_with_padding_by_the_lowest_float(queries, make_model, compiled):
    """ONNX Runtime's own operators give such a query the mean of all values."""
    settings = {"domain": "com.microsoft", "num_heads": 2, "unidirectional": 1}
    filtered = {"mask_filter_value": float(LOWEST), **settings}
    nodes = [
        make_node("MultiHeadAttention", [*ORDERS[0], "", "keep"], ["a"], **filtered),
        make_node("MultiHeadAttention", [*ORDERS[1], "", "", "added"], ["b"], **settings),
        make_node("Attention", ["q", "w", "bias", "keep"], ["c"], **filtered),
        make_node("Attention", ["k", "w", "bias", "", "", "added"], ["d"], **settings),
    ]
    feeds = drawn(dict.fromkeys("qkv", (1, queries, 16)))
    feeds |= {
        "keep": np.ones((1, queries), "int32"),
        "added": np.zeros((1, 1, queries, queries), "f"),
    }
    model = model_for(make_model, nodes, feeds, {"w": (16, 48), "bias": (48,)})
    library = compiled(model)
    feeds["keep"][:, :2], feeds["added"][..., :2] = 0, LOWEST
    assert_as_onnx_runtime(library.run(feeds), model, feeds, 1e-3)
