"""Lengths that ONNX Runtime rejects."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from tvm_droplet.errors import InputError
from tvm_droplet.tuner.reading import read_workload

MICROSOFT = {"domain": "com.microsoft", "num_heads": 1}
FLOATS = {"x": [4, 1, 8], "row": [1, 4, 8], "one": [1, 1, 8], "heads": [1, 1, 4, 8]}
CONSTANTS = {
    "w": (1, 8, 8),
    "qkv": (8, 24),
    "bias": (24,),
    "four": np.int32(4),
    "five": np.int32(5),
}


def grouped(name, new, past, total):
    operands, outputs = [new] * 3 + [past] * 2 + [name, total], [name + end for end in "YKV"]
    return make_node("GroupQueryAttention", operands, outputs, kv_num_heads=1, **MICROSOFT)


# By the model's input: its node, its type, its name in the operator, valid values and others.
CASES = {
    "steps": (
        make_node("RNN", ["x", "w", "w", "", "steps"], ["a"], hidden_size=8),
        *("int32", "sequence_lens", [0, 4], [-1, 5]),
    ),
    "reversed": (
        make_node("ReverseSequence", ["x", "reversed"], ["b"]),
        *("int64", "sequence_lens", [0, 4], [-1]),
    ),
    "keys": (
        make_node("Attention", ["heads"] * 3 + ["", "", "", "keys"], ["c"]),
        *("int64", "nonpad_kv_seqlen", [0, 4], [-1, 5, 2**32]),
    ),
    "prompt": (grouped("prompt", "row", "", "four"), "int32", "seqlens_k", [0, 3], [-1, 4]),
    "token": (grouped("token", "one", "heads", "five"), "int32", "seqlens_k", [0, 4], [-1, 5]),
    "ends": (
        make_node("Attention", ["row", "qkv", "bias", "ends"], ["d"], **MICROSOFT),
        *("int32", "mask_index", [1, 9], [-1]),
    ),
    "ring": (
        make_node("TensorScatter", ["row", "one", "ring"], ["e"], mode="circular"),
        *("int64", "write_indices", [0, 9], [-1, -4]),
    ),
}


def test_a_length_out_of_range_raises_and_is_named(make_model, compile_and_compare):
    nodes = [case[0] for case in CASES.values()]
    lengths = {name: np.ones(1, case[1]) for name, case in CASES.items()}
    inputs = FLOATS | {name: ([1], array.dtype.name) for name, array in lengths.items()}
    outputs = {node.output[0]: "float32" for node in nodes}
    model = make_model(nodes, inputs, CONSTANTS, outputs=outputs, opset=24)
    library, peer = (
        compile_and_compare(model),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    generator = np.random.default_rng(0)
    feeds = {name: generator.random(shape, "float32") for name, shape in FLOATS.items()} | lengths
    for name, (_, dtype, formal_name, valid, invalid) in CASES.items():
        for value in invalid:
            given = feeds | {name: np.array([value], dtype)}
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                peer.run(None, given)
            with pytest.raises(InputError, match=formal_name):
                library.run(given)
        for value in valid:
            given = feeds | {name: np.array([value], dtype)}
            for ours, right in zip(library.run(given), peer.run(None, given), strict=True):
                np.testing.assert_allclose(ours, right, atol=1e-4, err_msg=f"{name} of {value}")


def test_the_limit_follows_a_size_that_varies(make_model, compile_and_compare):
    nodes = [make_node("Attention", ["q", "k", "k", "", "", "", "n"], ["y"])]
    inputs = {"q": [1, 1, 2, 8], "k": [1, 1, "keys", 8], "n": ([1], "int64")}
    library = compile_and_compare(make_model(nodes, inputs, opset=24), shapes={"keys": "1..9"})
    q, k = np.ones((1, 1, 2, 8), "float32"), np.ones((1, 1, 5, 8), "float32")
    np.testing.assert_allclose(library(q, k, np.array([5])), q, 1e-6)
    with pytest.raises(InputError, match="nonpad_kv_seqlen"):
        library(q, k, np.array([6]))


def test_a_constant_length_out_of_range_is_refused(make_model, target):
    nodes = [make_node("RNN", ["x", "w", "w", "", "steps"], ["y"], hidden_size=8)]
    model = make_model(nodes, {"x": [4, 1, 8]}, {"w": (1, 8, 8), "steps": np.int32([5])})
    with pytest.raises(InputError, match="sequence_lens is out of range"):
        read_workload(model, target)
