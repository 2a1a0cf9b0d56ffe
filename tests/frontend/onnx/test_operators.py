"""Operators and opsets that stock TVM cannot compile, or compiles to wrong results."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from tvm_droplet.errors import InputError
from tvm_droplet.frontend.onnx.ops.node import CONVERTERS
from tvm_droplet.tuner.reading import read_workload

IMAGE = {"x": [1, 4, 7, 6]}
DOUBLING = {"scales": np.array([1, 1, 2, 3], "float32")}
CONV = node("Conv", ["x", "w"], ["a"], pads=[1] * 4)
ACTIVATIONS = ("Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Tanh")
KERNEL = {"w": (4, 4, 3, 3)}


def case(label, nodes, inputs=IMAGE, constants=None, **options):
    return pytest.param((nodes, inputs, constants), options, id=label)


CASES = [
    case("sum after conv", [CONV, node("Sum", ["a", "x", "a"], ["y"])], constants=KERNEL),
    case("dropout after conv", [CONV, node("Dropout", ["a"], ["y"])], constants=KERNEL),
    case("lrn after conv", [CONV, node("LRN", ["a"], ["y"], size=3, alpha=0.1)], constants=KERNEL),
    case("concat after conv", [CONV, node("Concat", ["a", "x"], ["y"], axis=1)], constants=KERNEL),
    case(
        "transposed conv with an output shape",
        [CONV, node("ConvTranspose", ["a", "w"], ["y"], strides=[2, 2], output_shape=[14, 12])],
        constants=KERNEL,
    ),
    case(
        "grouped conv with lower padding",
        [node("Conv", ["x", "w"], ["y"], group=2, strides=[2, 2], auto_pad="SAME_LOWER")],
        constants={"w": (6, 2, 2, 3)},
    ),
    case(
        "max pool with lower padding and indices",
        [
            node(
                "MaxPool",
                ["x"],
                ["y", "i"],
                kernel_shape=[2, 3],
                strides=[2, 2],
                auto_pad="SAME_LOWER",
            )
        ],
        outputs={"y": "float32", "i": "int64"},
    ),
    case("old slice", [node("Slice", ["x"], ["y"], starts=[2], ends=[5], axes=[3])], opset=8),
    case("old upsample", [node("Upsample", ["x", "scales"], ["y"])], constants=DOUBLING, opset=9),
    case(
        "old linear resize",
        [node("Resize", ["x", "scales"], ["y"], mode="linear")],
        constants=DOUBLING,
        opset=10,
    ),
    case("old softmax over several axes", [node("Softmax", ["x"], ["y"], axis=2)], opset=11),
    case("integer power", [node("Pow", ["x", "p"], ["y"])], constants={"p": np.int32(5)}),
    case("shape as output", [node("Shape", ["x"], ["y"], start=1)], outputs={"y": "int64"}),
    case("tanh gelu", [node("Gelu", ["x"], ["y"], approximate="tanh")], opset=20),
    case("identity", [node("Identity", ["x"], ["y"])]),
    case("scalar", [node("Neg", ["x"], ["y"])], {"x": []}),
    case(
        "float64",
        [node("Clip", ["x", "low"], ["y"])],
        {"x": ([9], "float64")},
        {"low": np.float64(0.1)},
        outputs={"y": "float64"},
    ),
    case(
        "shape arithmetic in int32",
        [
            node("Shape", ["x"], ["shape"], end=2),
            node("Cast", ["shape"], ["narrow"], to=onnx.TensorProto.INT32),
            node("Concat", ["narrow", "rest"], ["joined"], axis=0),
            node("Cast", ["joined"], ["wide"], to=onnx.TensorProto.INT64),
            node("Reshape", ["x", "wide"], ["y"]),
        ],
        constants={"rest": np.array([-1], "int32")},
    ),
    case(
        "long float16 mean",
        [node("Mul", ["x", "x"], ["a"]), node("ReduceMean", ["a"], ["y"], axes=[1])],
        {"x": ([2, 20000], "float16")},
        outputs={"y": "float16"},
    ),
    case(
        "activations",
        [node(name, ["x"], [name]) for name in ACTIVATIONS],
        outputs=dict.fromkeys(ACTIVATIONS, "float32"),
        opset=20,
    ),
    case(
        "layer norm far from zero",
        [node("Add", ["x", "far"], ["a"]), node("LayerNormalization", ["a", "g"], ["y"], axis=2)],
        constants={"far": np.float32(10), "g": (7, 6)},
    ),
    case(
        "batch norm without a conv",
        [node("BatchNormalization", ["x", "g", "b", "b", "v"], ["y"])],
        constants={"g": (4,), "b": (4,), "v": np.full(4, 2, "float32")},
    ),
]


@pytest.mark.parametrize(("graph", "options"), CASES)
def test_matches_onnx_runtime(graph, options, make_model, compile_and_compare, caplog):
    compile_and_compare(make_model(*graph, **options))
    assert "slower layout" not in caplog.text


def test_the_newest_opset_is_read(make_model, target):
    model = make_model([node("Relu", ["x"], ["y"])], IMAGE, opset=onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    reference = read_workload(model, target).model.reference
    np.testing.assert_array_equal(reference.outputs[0], np.maximum(reference.inputs["x"], 0))


def test_all_nodes_with_wrong_results_are_named(make_model, target, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Sin", lambda node: node.inputs[0])
    nodes = [
        node("Sin", ["x"], ["a"], "first"),
        node("Neg", ["a"], ["b"]),
        node("Sin", ["b"], ["y"], "second"),
    ]
    message = "; ".join(
        rf"node '{n}' \(Sin\) is not supported: [^;]*differs[^;]*" for n in ("first", "second")
    )
    with pytest.raises(InputError, match=f"^{message}$"):
        read_workload(make_model(nodes, IMAGE), target)


def test_a_logarithm_is_checked_on_positive_inputs(make_model, target):
    workload = read_workload(make_model([node("Log", ["x"], ["y"])], IMAGE), target)
    assert np.isfinite(workload.model.reference.outputs[0]).all()


def test_infinities_of_one_sign(make_model, compile_and_compare):
    nodes = [node("IsInf", ["x"], ["y"], detect_positive=0)]
    library = compile_and_compare(make_model(nodes, {"x": [3]}, outputs={"y": "bool"}))
    assert library(np.array([np.inf, -np.inf, np.nan], "float32")).tolist() == [False, True, False]
