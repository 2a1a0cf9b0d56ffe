"""No index, given or computed, leads outside its table."""

import numpy as np
import pytest
from model_fixtures import branch
from onnx.helper import make_node as node
from onnx.helper import make_opsetid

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


@pytest.mark.parametrize("operator", ["ScatterND", "GatherND"])
def test_coordinates_into_unequal_axes(operator, make_model, compile_and_compare):
    nodes = [node(operator, ["x", "i", "u"][: 3 if operator == "ScatterND" else 2], ["y"])]
    library = compile_and_compare(
        make_model(nodes, {"x": [5, 3], "i": ([1, 2], "int64"), "u": [1]})
    )
    x, update = np.arange(15, dtype="float32").reshape(5, 3), np.array([-1], "float32")
    assert library(x, [[4, -1]], update).flat[-1] == (-1 if operator == "ScatterND" else 14)
    for outside in [0, 3], [0, -4], [FAR, -FAR]:
        with pytest.raises(InputError, match="outside its table"):
            library(x, [outside], update)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
def test_a_computed_index_outside_its_table_raises(operator, make_model, compile_and_compare):
    nodes = [node("Mul", ["i", "i"], ["squares"]), node(operator, ["x", "squares"], ["y"])]
    model = make_model(nodes, {"x": [5], "i": ([1 << 15], "int64")})  # enough for several threads
    library, x = compile_and_compare(model), np.arange(5, dtype="float32")
    with pytest.raises(InputError, match="outside its table"):
        library(x, np.r_[np.ones((1 << 15) - 1, "int64"), 10**5])
    assert library(x, np.full(1 << 15, -2))[-1] == 4


def test_an_index_that_is_cast_to_bool_may_be_any_number(make_model, compile_and_compare):
    nodes = [node("Cast", ["i"], ["b"], to=9), node("Cast", ["b"], ["j"], to=7)]
    nodes += [node("Gather", ["x", "j"], ["y"])]
    library = compile_and_compare(make_model(nodes, {"x": [2], "i": ([2], "int64")}))
    assert library(np.float32([5, 6]), [77, 0]).tolist() == [6, 5]


def test_max_unpool(make_model, compile_and_compare):
    nodes = [node("MaxUnpool", ["x", "i"], ["y"], kernel_shape=[2, 2], strides=[2, 2])]
    model = make_model(nodes, {"x": [1, 1, 1, 1], "i": ([1, 1, 1, 1], "int64")})
    library, x = compile_and_compare(model), np.ones((1, 1, 1, 1), "float32")
    assert library(x, [[[[3]]]]).ravel().tolist() == [0, 0, 0, 1]
    for outside in 4, -1, 1 << 30:
        with pytest.raises(InputError, match="outside its table"):
            library(x, [[[[outside]]]])


def test_embed_layer_normalization(make_model, compile_and_compare):
    operands = ["ids", "", "words", "places", "", "scale", "bias"]
    nodes = [node("EmbedLayerNormalization", operands, ["y", "n"], domain="com.microsoft")]
    constants = {"words": (10, 8), "places": (6, 8), "scale": (8,), "bias": (8,)}
    model = make_model(nodes, {"ids": ([1, 3], "int32")}, constants)
    model.opset_import.append(make_opsetid("com.microsoft", 1))
    library = compile_and_compare(model)
    for outside in 10, -1, 1 << 30:
        with pytest.raises(InputError, match="table"):
            library(np.int32([[0, outside, 1]]))


def test_only_the_branch_that_is_taken_checks_its_index(make_model, compile_and_compare):
    look_up = node("Gather", ["x", "i"], ["a"])
    sides = {"then_branch": branch(look_up), "else_branch": branch(node("Neg", ["x"], ["b"]))}
    inputs = {"x": [2], "i": ([2], "int64"), "c": ([], "bool")}
    library = compile_and_compare(make_model([node("If", ["c"], ["y"], **sides)], inputs))
    x = np.float32([1, 2])
    assert library(x, [1, 0], True).tolist() == [2, 1]
    assert library(x, [FAR, 0], False).tolist() == [-1, -2]
    with pytest.raises(InputError, match="outside its table"):
        library(x, [FAR, 0], True)
