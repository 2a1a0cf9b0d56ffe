"""Resize reads the same input as ONNX Runtime, also where a place falls on a tie."""

import itertools

import numpy as np
import onnxruntime
from onnx.helper import make_node

ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


def resize(name, operands, placing="half_pixel", rounding="round_prefer_floor"):
    return make_node(
        "Resize", operands, [name], coordinate_transformation_mode=placing, nearest_mode=rounding
    )


def assert_same_reads(library, session, shapes):
    """Each input holds its own places."""
    feeds = {k: np.arange(np.prod(s), dtype="float32").reshape(s) for k, s in shapes.items()}
    results = zip(session.get_outputs(), library.run(feeds), session.run(None, feeds), strict=True)
    for output, ours, right in results:
        np.testing.assert_array_equal(ours, right, f"{output.name} at {shapes}")


def test_ties_at_fixed_sizes(make_model, compile_and_compare):
    placings = "half_pixel", "half_pixel_symmetric", "asymmetric"
    nodes = [
        resize(f"{placing} {rounding}", ["x", "", "", "size"], placing, rounding)
        for placing, rounding in itertools.product(placings, ROUNDINGS)
    ]
    nodes.append(resize("copy", ["x", "", "slightly"], "asymmetric", "floor"))
    constants = {"size": np.array([100, 224]), "slightly": np.float32([1.004, 1.004])}
    outputs, shapes = {node.output[0]: "float32" for node in nodes}, {"x": [48, 192]}
    model = make_model(nodes, shapes, constants, outputs=outputs, opset=19)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_same_reads(compile_and_compare(model), session, shapes)


def test_ties_at_every_size_of_a_range(make_model, compile_and_compare):
    nodes = [resize(name, ["x", "", "", "size"], rounding=name) for name in ROUNDINGS]
    nodes += [resize(name, ["x", "", name + "s"], "asymmetric", "floor") for name in ("odd", "bit")]
    constants = {"size": np.array([1, 1, 1, 224])}
    constants |= {"odds": np.float32([1, 1, 1, 41]), "bits": np.float32([1, 1, 1, 1.125])}
    outputs = {node.output[0]: "float32" for node in nodes}
    model = make_model(nodes, {"x": [1, 1, 1, "width"]}, constants, outputs=outputs, opset=19)
    library = compile_and_compare(model, shapes={"width": "1..600"})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for width in range(1, 601):
        assert_same_reads(library, session, {"x": [1, 1, 1, width]})
