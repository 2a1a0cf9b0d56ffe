"""A reduction over nothing gives its starting value, and not what an earlier call left."""

import numpy as np
import onnxruntime
from onnx.helper import make_node


def assert_as_onnx_runtime(library, model, feeds):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for output, ours, right in zip(model.graph.output, library.run(feeds), expected, strict=True):
        np.testing.assert_allclose(ours, right, 1e-4, 1e-5, err_msg=output.name)


def test_boxes_without_area_outside_the_image_and_on_ties(make_model, compile_and_compare):
    nodes = [
        make_node("Abs", ["extents"], ["sizes"]),
        make_node("Add", ["corners", "sizes"], ["ends"]),
        make_node("Concat", ["corners", "ends"], ["boxes"], axis=1),
        make_node("RoiAlign", ["x", "boxes", "images"], ["means"], output_height=2, output_width=2),
        make_node("Transpose", ["means"], ["y"]),  # so the means are in memory that calls share
        make_node("Concat", ["first", "boxes"], ["numbered"], axis=1),
        make_node("MaxRoiPool", ["x", "numbered"], ["maxima"], pooled_shape=[2, 2]),
    ]
    inputs = {"x": [1, 2, 8, 8], "corners": [5, 2], "extents": [5, 2]}
    constants = {"images": np.zeros(5, "int64"), "first": np.zeros((5, 1), "float32")}
    model = make_model(nodes, inputs, constants, outputs={"y": "float32", "maxima": "float32"})
    library = compile_and_compare(model)
    feeds = {"x": np.random.default_rng(0).standard_normal(inputs["x"], "float32")}
    library.run(feeds | dict.fromkeys(["corners", "extents"], np.full((5, 2), 3, "float32")))
    feeds["corners"] = np.float32([[2, 2], [2, 2], [2, 2], [20, 20], [-2.5, -1.5]])
    feeds["extents"] = np.float32([[0, 3], [3, 0], [0, 0], [4, 4], [6, 4]])
    assert_as_onnx_runtime(library, model, feeds)
    assert not library.run(feeds)[0].T[:4].any()


def test_sizes_of_zero_in_a_range(make_model, compile_and_compare):
    """The check sees nothing at the lower ends, where the outputs are empty too."""
    nodes = [
        make_node(name, [x, axis], [f"{name} of {x}"])
        for name in ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceLogSumExp")
        for x, axis in (("rows", "last"), ("column", "first"))
    ]
    nodes += [make_node("MatMul", ["rows", "column"], ["product"])]
    outputs = {node.output[0]: "float32" for node in nodes} | {"y": "float32"}
    nodes += [
        make_node("MatMul", ["q", "k"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    inputs = {"rows": ["m", "n"], "column": ["n", 1]}
    inputs |= {"q": ["m", 1, 8, 4], "k": ["m", 1, 4, "n"], "v": ["m", 1, "n", 4]}
    constants = {"first": np.array([0]), "last": np.array([1])}
    model = make_model(nodes, inputs, constants, outputs=outputs, opset=18)
    library = compile_and_compare(model, shapes={"m": "0..3", "n": "0..20"})
    for n in 20, 0:
        sizes = {"m": 2, "n": n}
        shapes = {name: [sizes.get(size, size) for size in shape] for name, shape in inputs.items()}
        feeds = {name: np.full(shape, 1.5, "float32") for name, shape in shapes.items()}
        assert_as_onnx_runtime(library, model, feeds)
