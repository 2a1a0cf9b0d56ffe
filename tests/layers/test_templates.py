"""Every setting of a template computes what the unscheduled kernel does."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from onnx.helper import make_node as node
from tvm.s_tir import Schedule

from tvm_droplet.compiler.passes import as_kernels, forms_for, prepared
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.cpu.tiles import heights
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.graph.choices import Choices
from tvm_droplet.graph.relax_graph import kernels
from tvm_droplet.layers.catalogue import layer_of
from tvm_droplet.layers.settings import note_settings
from tvm_droplet.program.finishing import finished
from tvm_droplet.verify.unscheduled import UnscheduledKernel

SILU = [node("Sigmoid", ["b"], ["c"]), node("Mul", ["b", "c"], ["y"])]
SAME = {"pads": [1] * 4}
FOUR_BITS = {"domain": "com.microsoft", "block_size": 32, "accuracy_level": 4}
LAYERS = {
    "matmul_add": (
        [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "bias"], ["b"]), *SILU],
        {"x": [3, 41, 52]},
        {"w": (52, 75), "bias": (75,)},
    ),
    "conv2d": (
        [node("Conv", ["x", "w"], ["y"], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1])],
        {"x": [2, 6, 15, 17]},
        {"w": (36, 6, 2, 3)},
    ),
    "grouped": (
        [node("Conv", ["x", "w"], ["b"], group=3, strides=[1, 2], **SAME), *SILU],
        {"x": [2, 18, 9, 13]},
        {"w": (111, 6, 3, 2)},
    ),
    "narrow_groups": (
        [node("Conv", ["x", "w"], ["b"], group=16, strides=[1, 2], **SAME), *SILU],
        {"x": [2, 32, 9, 23]},
        {"w": (32, 2, 3, 3)},
    ),
    "relu_transpose": (
        [node("Transpose", ["x"], ["b"], perm=[0, 2, 1]), node("Relu", ["b"], ["y"])],
        {"x": [2, 53, 70]},
        {},
    ),
    "winograd": (
        [node("Conv", ["x", "w"], ["b"], **SAME), *SILU],
        {"x": [2, 48, 22, 19]},
        {"w": (80, 48, 3, 3)},
    ),
    "depthwise_relu_conv2d": (
        [
            node("Conv", ["x", "v"], ["a"], group=21, strides=[1, 2], **SAME),
            node("Relu", ["a"], ["b"]),
            node("Conv", ["b", "w"], ["y"]),
        ],
        {"x": [2, 21, 20, 37]},
        {"v": (21, 1, 3, 3), "w": (28, 21, 1, 1)},
    ),
    "max_pool2d": (
        [
            node("Conv", ["x", "v"], ["a"]),
            node("MaxPool", ["a"], ["y"], kernel_shape=[4, 3], strides=[2, 2], ceil_mode=1, **SAME),
        ],
        {"x": [1, 2, 50, 47]},
        {"v": (19, 2, 1, 1)},
    ),
    "attention": (
        [
            node("MatMul", ["q", "k"], ["a"]),
            node("Add", ["a", "mask"], ["b"]),
            node("Softmax", ["b"], ["c"]),
            node("MatMul", ["c", "v"], ["y"]),
        ],
        {"q": [1, 3, 53, 10], "k": [1, 3, 10, 45], "v": [1, 3, 45, 27], "mask": [53, 45]},
        {},
    ),
    "attention for few queries": (
        [node("Attention", ["q", "k", "v", "mask"], ["y"])],
        {"q": [2, 6, 3, 20], "k": [2, 2, 45, 20], "v": [2, 2, 45, 27], "mask": [3, 45]},
        {},
    ),
    "byte_matmul": (
        [node("MatMulNBits", ["x", "w", "s"], ["b"], K=96, N=75, **FOUR_BITS), *SILU],
        {"x": [3, 7, 96]},
        {
            "w": np.random.default_rng(0).integers(256, size=(75, 3, 16), dtype="uint8"),
            "s": (75, 3),
        },
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("cpu", "cores"), [("haswell", 2), ("skylake-avx512", 3), ("nehalem", 1)])
def test_random_settings(name, cpu, cores, make_model, target):
    """The loops are written for each kind of CPU, and compiled for this one."""
    theirs = tvm.target.Target(
        {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu, "num-cores": cores}
    )
    graph = read_onnx(make_model(*LAYERS[name], opset=23), {}, {}).mod
    form = forms_for(graph, theirs)[0]
    mod, _ = as_kernels(prepared(graph, form), theirs, form, Choices(), {})
    (func,) = (f for key, f in kernels(mod).items() if key.name_hint.startswith(name.split()[0]))
    kernel = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    reference, template = (
        UnscheduledKernel(kernel).reference({}),
        layer_of(func, Cpu.of(theirs)),
    )
    rng = np.random.default_rng([cores, len(name)])
    for _ in range(2):
        settings = {key: x[rng.integers(len(x))] for key, x in template.options.items()}
        scheduled = note_settings(Schedule(kernel), template, settings).mod
        tensors = list(map(tvm.runtime.tensor, reference.inputs.values()))
        tvm.tirx.build(finished(scheduled, target), target)(*tensors)
        assert reference.mismatch([tensors[-1].numpy()]) is None, settings


@pytest.mark.parametrize(
    ("rows", "tallest", "expected"),
    [(49, 6, [(4, 6), (5, 5)]), (12, 6, [(2, 6)]), (1, 4, [(1, 1)])],
)
def test_no_tile_is_left_with_a_few_rows(rows, tallest, expected):
    assert heights(rows, tallest) == expected


def test_one_block_of_rows_stays_one_at_other_sizes(make_model, target):
    """The cores have shared its panels. With a block each, both would read all the weights."""
    graph = read_onnx(
        make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [8, 64]}, {"w": (64, 96)}), {}, {}
    ).mod
    form = forms_for(graph, target)[0]
    (func,) = kernels(as_kernels(prepared(graph, form), target, form, Choices(), {})[0]).values()
    template = layer_of(func, replace(Cpu.of(target), cores=2))
    for blocks, shared in (1, "columns"), (2, "rows"):
        settings = {**template.default, "blocks": blocks, "shared": "rows"}
        assert template.for_any_size(settings)["shared"] == shared
