"""Resizing, quantised arithmetic, transforms, empty tensors, and other operators that TVM lacks."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node as node

from tvm_droplet.frontend.onnx import precision
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

IMAGE = {"x": [1, 2, 7, 6]}
SCALES = {"s": np.float32(0.11), "t": np.float32(0.73), "z": np.uint8(100), "wz": np.int8(0)}
BYTES = np.random.default_rng(0).integers(-60, 60, (4, 2, 3)).astype("int8")


def case(operator, names, inputs, constants=None, dtype="float32", opset=20, **attributes):
    graph = [node(operator, names.split(" "), ["y"], **attributes)], inputs, constants
    label = "-".join(map(str, [operator, *attributes.values()]))
    return pytest.param(graph, {"outputs": {"y": dtype}, "opset": opset}, id=label)


def resize(to, **attributes):
    is_scaled = isinstance(to[-1], float)
    constants = {
        "to": np.array(to, "float32" if is_scaled else "int64"),
        "roi": np.float32([0.2, -0.3, 0.9, 0.8]),
    }
    names = "x " + "roi" * ("extrapolation_value" in attributes) + (" to" if is_scaled else "  to")
    return case("Resize", names, IMAGE, constants, **attributes)


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        resize([1, 1, 1.5, 1.7], mode="linear"),
        resize([1, 2.0, 0.6, 1.0], mode="nearest", nearest_mode="round_prefer_ceil"),
        resize([1, 2, 3, 2], mode="linear", antialias=1),
        resize([11, 4], mode="cubic", axes=[3, 2], exclude_outside=1),
        resize([9, 9], mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        resize(
            [5, 4],
            mode="linear",
            axes=[2, 3],
            coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=9.0,
        ),
        case(
            "DFT",
            "x n axis",
            {"x": [2, 7, 3, 2]},
            {"n": np.array(10), "axis": np.array(1)},
            inverse=1,
        ),
        case("DFT", "x", {"x": [2, 9, 1]}, opset=17, onesided=1),
        case("STFT", "x step window", {"x": [1, 50, 1]}, {"step": np.array(8), "window": (16,)}),
        case(
            "Col2Im",
            "x image block",
            {"x": [1, 12, 9]},
            {"image": np.array([5, 6]), "block": np.array([2, 3])},
            strides=[2, 1],
            dilations=[1, 2],
            pads=[1, 0, 0, 1],
        ),
        case(
            "DeformConv",
            "x w shifts b mask",
            IMAGE | {"shifts": [1, 8, 6, 5], "mask": [1, 4, 6, 5]},
            {"w": (4, 1, 2, 2), "b": (4,)},
            group=2,
        ),
        case(
            "OneHot",
            "i n values",
            {"i": ([2, 3], "int64")},
            {"n": np.array(4), "values": (2,)},
            axis=1,
        ),
        case(
            "ReverseSequence",
            "x n",
            {"x": [3, 5, 2], "n": ([3], "int64")},
            batch_axis=0,
            time_axis=1,
        ),
        case("LpNormalization", "x", IMAGE, p=1, axis=1),
        case("ReduceMin", "x axes", {"x": ([9, 2], "bool")}, {"axes": np.array([1])}, "bool"),
        case("Sinh", "x", IMAGE),
        case("Celu", "x", IMAGE, alpha=2.0),
        case(
            "BitShift",
            "x n",
            {"x": ([9], "uint8"), "n": ([9], "uint8")},
            dtype="uint8",
            opset=27,
            direction="RIGHT",
        ),
        case(
            "Pad",
            "x pads value axes",
            IMAGE | {"value": []},
            {"pads": np.array([2, -1, 1, 3]), "axes": np.array([-1, 2])},
        ),
        case("Concat", "none x", IMAGE | {"none": [1, 2, 0, 6]}, axis=2),
        case("ReduceSumSquare", "x axes", {"x": [2, 0, 4]}, {"axes": np.array([1])}),
        case("Relu", "x", {"x": [2, 0]}),
        case("Clip", "x low high", {"x": [9], "low": [], "high": []}),
        case("Expand", "x to", {"x": [2, 1, 3]}, {"to": np.array([2, 0, 3])}),
        case(
            "AffineGrid", "x to", {"x": [2, 2, 3]}, {"to": np.array([2, 1, 5, 6])}, align_corners=1
        ),
        case(
            "AffineGrid", "x to", {"x": [1, 2, 3]}, {"to": np.int64([1, 1, 1, 4])}, align_corners=1
        ),
        case("Det", "x", {"x": [5, 3, 3]}),
        case("DFT", "x", {"x": [2, 600, 2]}, opset=17, axis=1, inverse=1),
        case("Tile", "x times", IMAGE, {"times": np.array([2, 1, 2, 3])}),
        case(
            "Col2Im",
            "x image block",
            {"x": [1, 12, 15]},
            {"image": np.array([5, 6]), "block": np.array([2, 3])},
            dilations=[1, 2],
            pads=[1, 0, 0, 1],
        ),
        case("ReduceL2", "x axes", {"x": ([3, 7], "int32")}, {"axes": np.array([1])}, "int32"),
    ],
)
def test_matches_onnx_runtime(graph, options, make_model, compile_and_compare):
    compile_and_compare(make_model(*graph, **options))


def test_the_largest_bytes_do_not_saturate(make_model, target, tmp_path):
    constants = {"w": np.full((64, 16), -128, "int8"), "z": np.uint8(0), "wz": np.int8(0)}
    nodes = [node("MatMulInteger", ["x", "w", "z", "wz"], ["y"])]
    model = make_model(nodes, {"x": ([8, 64], "uint8")}, constants, outputs={"y": "int32"})
    x = np.full((8, 64), 255, "uint8")
    export(
        read_workload(model, target, inputs={"x": x}),
        None,
        TargetMachine(target),
        tmp_path / "m.so",
        {},
    )
    assert (load(tmp_path / "m.so")(x) == 64 * 255 * -128).all()


def quantised(operator, names, shape, constants=None, **attributes):
    return case(
        operator,
        names,
        {"x": (shape, "uint8")},
        SCALES | (constants or {}),
        "uint8",
        21,
        **attributes,
    )


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        quantised(
            "QLinearConv",
            "x s z w ws wz t z b",
            [1, 2, 40],
            {"w": BYTES, "ws": np.float32([1, 2, 3, 4]) / 99, "b": np.int32([900, -70, 0, 5])},
            pads=[1, 1],
        ),
        quantised("QLinearMatMul", "x s z w s wz t z", [4, 30, 2], {"w": BYTES}),
        quantised(
            "QGemm",
            "x s z w s wz b t z",
            [30, 6],
            {"w": BYTES.reshape(4, 6), "b": np.int32([900, -70, 0, 5])},
            transB=1,
            domain="com.microsoft",
        ),
        *(
            quantised(f"QLinear{name}", names, [2, 3, 6, 6], domain="com.microsoft", **attributes)
            for name, names, attributes in [
                ("Add", "x s z x t z t z", {}),
                ("LeakyRelu", "x s z s z", {"alpha": 0.23}),
                ("AveragePool", "x s z s z", {"kernel_shape": [3, 3]}),
                ("Concat", "t z x s z x t z", {"axis": 1}),
            ]
        ),
        case(
            "ConvInteger",
            "x w z",
            {"x": ([1, 2, 40], "uint8")},
            SCALES | {"w": BYTES.view("uint8")},
            "int32",
            pads=[1, 1],
        ),
        case(
            "QuantizeLinear",
            "x blocks zeros",
            {"x": [2, 50]},
            {"blocks": np.float32([[1, 2], [3, 4]]) / 99, "zeros": BYTES[:2, :, 0]},
            "int8",
            21,
            block_size=32,
        ),
    ],
)
def test_quantised_results_are_right_to_a_step(graph, options, make_model, target, tmp_path):
    model = make_model(*graph, **options)
    workload = read_workload(model, target)
    export(workload, None, TargetMachine(target), tmp_path / "model.so", {})
    (spec,), rng = workload.model.inputs, np.random.default_rng(1)
    x = rng.integers(256, size=spec.shape) if spec.dtype == "uint8" else rng.normal(size=spec.shape)
    inputs = {"x": x.astype(spec.dtype)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    errors = np.abs(load(tmp_path / "model.so").run(inputs)[0].astype(int) - expected)
    assert len(np.unique(expected)) > 20
    assert errors.max() <= 1 and errors.mean() < 0.02


@pytest.mark.parametrize("operator", ["And", "Or", "Xor", "Equal"])
def test_truth_values_in_vectors(operator, make_model, compile_and_compare):
    nodes = [
        node("Reshape", ["a", "shape"], ["columns"]),
        node(operator, ["rows", "columns"], ["c"]),
    ]
    nodes += [node("Where", ["c", "x", "zero"], ["y"])]
    inputs = {"a": ([128, 1], "bool"), "rows": ([128, 1], "bool"), "x": [128, 1]}
    compile_and_compare(
        make_model(nodes, inputs, {"zero": np.float32(0), "shape": np.array([1, 128])})
    )


def test_grams_are_counted(make_model, compile_library):
    pool = {"pool_int64s": [2, 3, 2, 3, 3, 3], "ngram_counts": [0, 2], "ngram_indexes": range(4)}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    nodes = [node("TfIdfVectorizer", ["x"], ["y"], mode="TF", **pool, **lengths)]
    library = compile_library(make_model(nodes, {"x": ([5], "int64")}))
    assert library(np.int64([2, 3, 3, 9, 3])).tolist() == [1, 3, 2, 2]


def test_an_evaluator_that_takes_too_long_gives_no_answer(make_model, monkeypatch):
    """ONNX Runtime has no such convolution in float64."""
    model = make_model([node("Conv", ["x", "w"], ["y"])], IMAGE, {"w": (4, 2, 3, 3)})
    ordinary = read_onnx(model, {}, {}).reference
    assert precision.ExactRun(model, ordinary)(ordinary.inputs)[0].dtype == "float64"
    monkeypatch.setattr(precision, "_EVALUATOR_SECS", -1)
    assert precision.ExactRun(model, ordinary)(ordinary.inputs) is None


def test_places_by_columns_are_of_the_first_maximum_by_rows(make_model, compile_library):
    pool = node("MaxPool", ["x"], ["y", "at"], kernel_shape=[2, 2], storage_order=1)
    outputs = {"y": "float32", "at": "int64"}
    library = compile_library(make_model([pool], {"x": [1, 2, 2, 2]}, outputs=outputs))
    assert library(np.float32([[[[0, 1], [1, 0]]] * 2]))[1].ravel().tolist() == [2, 6]
