"""Attention, rotary embeddings and the norms, in the specification's forms and ONNX Runtime's."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from tvm_droplet.errors import InputError

ANGLES = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
WITH_CACHE = dict.fromkeys(["y", "new_k", "new_v"], "float32")


def fused(*arguments, **attributes):
    return make_node(*arguments, domain="com.microsoft", **attributes)


def case(label, node, inputs, constants=None, opset=17):
    outputs = dict.fromkeys(filter(None, node.output), "float32")
    return pytest.param(([node], inputs, constants), {"outputs": outputs, "opset": opset}, id=label)


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        case(
            "grouped, causal, with a cache and a mask",
            make_node(
                "Attention",
                ["q", "k", "v", "mask", "pk", "pv"],
                list(WITH_CACHE),
                is_causal=1,
                q_num_heads=4,
                kv_num_heads=2,
            ),
            {
                "q": [2, 3, 32],
                "k": [2, 3, 16],
                "v": [2, 3, 8],
                "mask": ([3, 8], "bool"),
                "pk": [2, 2, 5, 8],
                "pv": [2, 2, 5, 4],
            },
            opset=23,
        ),
        case(
            "projecting, with lengths",
            fused("Attention", ["x", "w", "b", "length"], ["y"], num_heads=2),
            {"x": [2, 4, 8], "length": ([2], "int32")},
            {"w": (8, 24), "b": (24,)},
        ),
        case(
            "projecting, causal, with a cache",
            fused(
                "Attention",
                ["x", "w", "b", "mask", "past"],
                ["y", "present"],
                num_heads=2,
                unidirectional=1,
            ),
            {"x": [2, 3, 8], "mask": ([2, 8], "int32"), "past": [2, 2, 2, 5, 4]},
            {"w": (8, 24), "b": (24,)},
        ),
        case(
            "multi-head, with biases and a cache",
            fused(
                "MultiHeadAttention",
                ["q", "k", "v", "b", "mask", "added", "pk", "pv"],
                list(WITH_CACHE),
                num_heads=2,
            ),
            {
                "q": [2, 3, 8],
                "k": [2, 3, 8],
                "v": [2, 3, 8],
                "mask": ([2, 5], "int32"),
                "added": [1, 2, 3, 5],
                "pk": [2, 2, 2, 4],
                "pv": [2, 2, 2, 4],
            },
            {"b": (24,)},
        ),
        case(
            "rotary, interleaved and partial",
            make_node(
                "RotaryEmbedding",
                ["x", "cos", "sin", "at"],
                ["y"],
                interleaved=1,
                rotary_embedding_dim=16,
            ),
            {"x": [2, 2, 3, 20], "at": ([2, 3], "int64")},
            TABLES,
            opset=23,
        ),
        case(
            "rotary from a start",
            fused("RotaryEmbedding", ["x", "at", "cos", "sin"], ["y"]),
            {"x": [2, 3, 32], "at": ([1], "int64")},
            TABLES,
        ),
        case(
            "rms over two axes",
            make_node("RMSNormalization", ["x", "g"], ["y"], axis=1),
            {"x": [2, 3, 8]},
            {"g": (3, 8)},
            opset=23,
        ),
        case(
            "rms of a sum",
            fused(
                "SkipSimplifiedLayerNormalization",
                ["x", "skip", "g"],
                ["y", "", "", "sum"],
                epsilon=1e-5,
            ),
            {"x": [1, 3, 8], "skip": [1, 3, 8]},
            {"g": (8,)},
        ),
        *(
            case(name, fused(name, ["x", "b"], ["y"]), {"x": [3, 8]}, {"b": (8,)})
            for name in ("BiasGelu", "FastGelu")
        ),
        case("QuickGelu", fused("QuickGelu", ["x"], ["y"]), {"x": [3, 8]}),
        case(
            "FusedMatMul",
            fused("FusedMatMul", ["a", "b"], ["y"], transB=1, alpha=0.5),
            {"a": [2, 3, 8], "b": [2, 5, 8]},
        ),
    ],
)
def test_matches_onnx_runtime(graph, options, make_model, compile_and_compare):
    compile_and_compare(make_model(*graph, **options))


@pytest.mark.parametrize(
    ("new", "held", "total", "lengths", "options"),
    [
        (4, 0, 4, [4, 2], {"do_rotary": 1}),
        (1, 5, 6, [6, 3], {"do_rotary": 1, "rotary_interleaved": 1}),
        (1, 8, 6, [6, 4], {"local_window_size": 3, "softcap": 2.0}),
    ],
    ids=["a padded prompt", "a growing cache", "a cache with room to spare"],
)
def test_group_query_attention(new, held, total, lengths, options, make_model, compile_and_compare):
    names = ["qkv", "", "", "pk", "pv", "last", "total", "cos", "sin"][
        : 9 if "do_rotary" in options else 7
    ]
    node = fused(
        "GroupQueryAttention", names, list(WITH_CACHE), num_heads=4, kv_num_heads=2, **options
    )
    inputs = {"qkv": [2, new, 128], "pk": [2, 2, held, 16], "pv": [2, 2, held, 16]}
    model = make_model(
        [node],
        inputs | {"last": ([2], "int32")},
        {"total": np.int32(total), **TABLES},
        outputs=WITH_CACHE,
    )
    library, rng = compile_and_compare(model), np.random.default_rng(1)
    arrays = {name: rng.standard_normal(shape, "float32") for name, shape in inputs.items()}
    arrays["last"] = np.int32(lengths) - 1
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)
    for pair in zip(library.run(arrays), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    if held:
        with pytest.raises(InputError, match="seqlens_k"):
            library.run(arrays | {"last": np.int32([1, 99])})
