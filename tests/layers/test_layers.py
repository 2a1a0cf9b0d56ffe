"""The work that is taken out of a model, and that its results stay."""

import numpy as np
import pytest
from onnx.helper import make_node as node

from tvm_droplet.compiler.lowering import check
from tvm_droplet.compiler.variants import schedule, with_choices
from tvm_droplet.program.steps import Once, launches_in
from tvm_droplet.program.work import described
from tvm_droplet.tuner.reading import read_workload

SAME = {"pads": [1] * 4}


def launches(model, target):
    """Of the calls after the first."""
    steps = schedule(model, None, target).program.steps
    regular = launches_in([step for step in steps if not isinstance(step, Once)])
    names = [step.kernel.name.rpartition("_")[0] for step in regular]
    return names[:-1] if names[-1] == "reshape" else names  # only an output's is a kernel


@pytest.fixture
def kernels_of(make_model, target, compile_and_compare, caplog):
    def run(*graph, **options):
        model = make_model(*graph, **options)
        compile_and_compare(model)
        assert "the model keeps" not in caplog.text
        return launches(read_workload(model, target).model, target)

    return run


def heads(x, name, order):
    return [
        node("MatMul", [x, f"w{name}"], [f"{name}1"]),
        node("Add", [f"{name}1", "bias"], [f"{name}2"]),
        node("Reshape", [f"{name}2", "split"], [f"{name}3"]),
        node("Transpose", [f"{name}3"], [name], perm=order),
    ]


def attention(*between):
    nodes = [
        *heads("x", "q", [0, 2, 1, 3]),
        *heads("x", "k", [0, 2, 3, 1]),
        *heads("x", "v", [0, 2, 1, 3]),
        node("MatMul", ["q", "k"], ["raw"]),
        node("Div", ["raw", "root"], ["scores"]),
        *between,
        node("MatMul", ["p", "v"], ["mixed"]),
        node("Transpose", ["mixed"], ["back"], perm=[0, 2, 1, 3]),
        node("Reshape", ["back", "whole"], ["y"]),
    ]
    rng = np.random.default_rng(0)
    constants = {f"w{name}": rng.normal(0, 0.1, (24, 24)).astype("float32") for name in "qkv"}
    constants |= {"bias": (24,), "root": np.float32(3), "zero": np.float32(0)}
    constants |= {"split": np.int64([2, 19, 2, 12]), "whole": np.int64([2, 19, 24])}
    return nodes, {"x": [2, 19, 24], "mask": [2, 1, 19, 19]}, constants


def test_attention_is_one_matmul_and_one_kernel(kernels_of):
    graph = attention(node("Add", ["scores", "mask"], ["s"]), node("Softmax", ["s"], ["p"]))
    assert kernels_of(*graph) == ["matmul_add", "attention"]


def test_a_query_without_keys_gives_zeros_where_the_model_says_so(
    make_model, compile_and_compare, target
):
    model = make_model(
        *attention(
            node("Add", ["scores", "mask"], ["s"]),
            node("Softmax", ["s"], ["w"]),
            node("IsNaN", ["w"], ["bad"]),
            node("Where", ["bad", "zero", "w"], ["p"]),
        )
    )
    assert launches(read_workload(model, target).model, target) == ["matmul_add", "attention"]
    mask = np.zeros((2, 1, 19, 19), "float32")
    mask[0, 0, 3] = -np.inf
    y = compile_and_compare(model)(np.ones((2, 19, 24), "float32"), mask)
    assert not y[0, 3].any() and y[0, 2].all()


def test_weights_that_are_an_output_too_are_computed(kernels_of):
    graph = attention(node("Add", ["scores", "mask"], ["s"]), node("Softmax", ["s"], ["p"]))
    assert "attention" not in kernels_of(*graph, outputs={"y": "float32", "p": "float32"})


@pytest.mark.parametrize("nested", [True, False])
def test_concatenation_and_padding_copy_nothing(nested, kernels_of):
    nodes = [
        node("Conv", ["x", "u"], ["a"]),
        node("Conv", ["a", "v"], ["b"], **SAME),
        node("Concat", ["a", "b"], ["c"], axis=1),
        node("Relu", ["c"], ["d"]),
        node("Conv", ["d", "w"], ["e"]),
        node("Concat", ["c", "e"] if nested else ["a", "b", "e"], ["f"], axis=1),
        node("GlobalMaxPool", ["f"], ["y"]),
    ]
    nodes[1:2] = [node("Conv", ["x", "t"], ["x2"]), node("Conv", ["x2", "v"], ["b"], **SAME)]
    weights = {"u": (16, 5, 1, 1), "t": (9, 5, 1, 1), "v": (32, 9, 3, 3), "w": (16, 48, 1, 1)}
    found = kernels_of(nodes, {"x": [2, 5, 9, 7]}, weights)
    assert "relu_conv2d" in found and not {"concat", "pad"} & set(found)


def test_a_part_that_cannot_move_is_copied(kernels_of):
    """It is needed twice in one concatenation, and in two paddings."""
    nodes = [
        node("Conv", ["x", "u"], ["a"]),
        node("Conv", ["a", "v"], ["b"], group=16, **SAME),
        node("MaxPool", ["a"], ["c"], kernel_shape=[3, 3], **SAME),
        node("Concat", ["a", "b", "c", "a"], ["y"], axis=1),
    ]
    found = kernels_of(nodes, {"x": [1, 5, 9, 7]}, {"u": (16, 5, 1, 1), "v": (16, 1, 3, 3)})
    assert {"concat", "pad"} <= set(found)


def test_borders_that_are_filled_once_stay_right(make_model, compile_and_compare):
    """Three paddings of one shape: two are alive together, and one has another border."""
    nodes = [
        node("Conv", ["x", "u"], ["a"]),
        node("Conv", ["a", "v"], ["b"], group=16, **SAME),
        node("Conv", ["b", "v"], ["c"], group=16, **SAME),
        node("Conv", ["c", "v"], ["d"], group=16, **SAME),
        node("Add", ["d", "a"], ["e"]),
        node("MaxPool", ["e"], ["y"], kernel_shape=[3, 3], **SAME),
    ]
    model = make_model(nodes, {"x": [1, 5, 9, 7]}, {"u": (16, 5, 1, 1), "v": (16, 1, 3, 3)})
    library, x = compile_and_compare(model), np.ones((1, 5, 9, 7), "float32")
    first = library(x)
    library(np.full_like(x, np.nan))
    np.testing.assert_array_equal(library(x), first)


def test_scales_fold_and_a_mean_comes_before_its_convolution(kernels_of):
    nodes = [
        node("Conv", ["x", "u"], ["a"]),
        node("AveragePool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Transpose", ["b"], ["c"], perm=[0, 2, 3, 1]),
        node("MatMul", ["c", "w"], ["d"]),
        node("Add", ["d", "bias"], ["e"]),
        node("Mul", ["scale", "e"], ["f"]),
        node("Div", ["f", "two"], ["g"]),
        node("Add", ["g", "bias"], ["y"]),
    ]
    constants = {
        "u": (16, 8, 1, 1),
        "w": (16, 24),
        "bias": (24,),
        "scale": (24,),
        "two": np.float32(2),
    }
    found = kernels_of(nodes, {"x": [1, 8, 10, 10]}, constants)
    assert found == ["transpose_avg_pool2d", "conv2d", "matmul_add"]


def test_a_convolution_in_one_dimension_keeps_its_activation(kernels_of):
    nodes = [
        node("Conv", ["x", "u", "bias"], ["a"], pads=[1, 2], strides=[2]),
        node("Gelu", ["a"], ["b"]),
        node("Transpose", ["b"], ["y"], perm=[0, 2, 1]),
    ]
    found = kernels_of(nodes, {"x": [2, 6, 40]}, {"u": (24, 6, 3), "bias": (24,)}, opset=20)
    assert found[-1] == "conv1d_add_gelu"


@pytest.fixture(scope="module")
def excited(make_model, target):
    nodes = [
        node("Conv", ["x", "u"], ["a"], name="widen", **SAME),
        node("Conv", ["a", "v"], ["b"], name="depthwise", group=96, **SAME),
        node("Conv", ["b", "w"], ["c"], name="mix"),
        node("GlobalAveragePool", ["c"], ["d"], name="squeeze"),
        node("Conv", ["d", "w"], ["e"], name="excite"),
        node("Sigmoid", ["e"], ["f"], name="gate"),
        node("Mul", ["f", "c"], ["g"], name="scale"),
        node("Conv", ["g", "w"], ["y"], name="project"),
    ]
    rng = np.random.default_rng(0)
    shapes = {"u": (96, 32, 3, 3), "v": (96, 1, 3, 3), "w": (96, 96, 1, 1)}
    weights = {name: rng.normal(0, 0.03, shape).astype("float32") for name, shape in shapes.items()}
    return read_workload(make_model(nodes, {"x": [1, 32, 12, 12]}, weights), target).model


def test_each_kernel_knows_its_nodes(excited, target):
    nodes = [entry["nodes"] for entry in described(schedule(excited, None, target).program)]
    assert ["excite", "gate"] in nodes and ["scale", "project"] in nodes
    assert ["widen"] in nodes and ["squeeze"] in nodes


@pytest.mark.parametrize("kind", ["algorithm", "fusion"])
def test_the_other_choices_are_other_kernels_and_right(kind, excited, target):
    program = schedule(excited, None, target).program
    chosen = {key: site.options[-1] for key, site in excited.sites.items() if key.decision == kind}
    other = with_choices(excited, chosen)
    assert set(schedule(other, None, target).program.kernels) != set(program.kernels)
    check(other, None, target)
