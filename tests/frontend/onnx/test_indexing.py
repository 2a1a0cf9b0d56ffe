"""No index, given or computed, leads outside its table."""

import numpy as np
import pytest
from onnx.helper import make_node as node

from tvm_droplet.errors import InputError

FAR = 10**10


@pytest.mark.parametrize(
    ("operator", "updates", "attributes", "length"),
    [
        ("Gather", None, {}, 5),
        ("GatherElements", None, {"axis": -1}, 4),
        ("GatherND", None, {}, 5),
        ("ScatterElements", (1, 1), {"axis": 1}, 4),
        ("ScatterND", (1, 4), {}, 5),
    ],
)
def test_an_input_outside_a_computed_table_is_an_error(
    operator, updates, attributes, length, make_model, compile_and_compare
):
    operands = ["table", "i", *(["updates"] if updates else [])]
    nodes = [node("Neg", ["x"], ["table"]), node(operator, operands, ["y"], **attributes)]
    inputs = {"x": ["rows", 4], "i": ([1, 1], "int64")}
    model = make_model(nodes, inputs, {"updates": updates} if updates else {})
    library = compile_and_compare(model, shapes={"x": [5, 4]})
    x = np.arange(20, dtype="float32").reshape(5, 4)
    np.testing.assert_array_equal(library(x, [[-1]]), library(x, [[length - 1]]))
    with pytest.raises(InputError, match=f"index {length}, but its table has only {length}"):
        library(x, [[length]])


def test_a_table_of_weights_with_narrow_indices(make_model, compile_and_compare):
    nodes = [node("Gather", ["table", "ids"], ["y"])]
    library = compile_and_compare(make_model(nodes, {"ids": ([2], "int32")}, {"table": (100, 4)}))
    with pytest.raises(InputError, match="index -101, but its table has only 100"):
        library(np.array([0, -101], "int32"))


def test_coordinates_into_unequal_axes_are_clipped(make_model, compile_and_compare):
    nodes = [node("ScatterND", ["x", "i", "u"], ["a"]), node("GatherND", ["x", "i"], ["b"])]
    inputs = {"x": [5, 3], "i": ([1, 2], "int64"), "u": [1]}
    library = compile_and_compare(make_model(nodes, inputs, outputs=dict.fromkeys("ab", "float32")))
    x = np.arange(15, dtype="float32").reshape(5, 3)
    for given, reached in ([4, -1], (4, 2)), ([FAR, -FAR], (4, 0)):
        scattered, gathered = library(x, [given], np.array([-1], "float32"))
        assert scattered[reached] == -1
        assert gathered == [x[reached]]


def test_a_computed_index_is_clipped(make_model, compile_and_compare):
    nodes = [node("Mul", ["i", "i"], ["squares"]), node("GatherElements", ["x", "squares"], ["y"])]
    library = compile_and_compare(make_model(nodes, {"x": [5], "i": ([2], "int64")}))
    assert library(np.arange(5, dtype="float32"), [-1, 10**5]).tolist() == [1, 4]
