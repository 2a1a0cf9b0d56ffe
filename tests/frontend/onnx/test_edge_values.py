"""NaN, masks, values far from zero and divisors of zero, which no ordinary input shows."""

import numpy as np
import onnxruntime
import pytest
from model_fixtures import branch
from onnx.helper import make_node as node
from onnx.helper import make_opsetid

from tvm_droplet.compiler.lowering import check
from tvm_droplet.errors import InputError
from tvm_droplet.frontend.onnx.ops.node import CONVERTERS
from tvm_droplet.tuner.reading import read_workload

NAN, INF = np.nan, np.inf


def theirs(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def test_a_clip_without_a_bound_makes_an_infinity_finite(make_model, compile_and_compare):
    model = make_model([node("Clip", ["x", "low"], ["y"])], {"x": [3]}, {"low": np.float32(1)})
    result = compile_and_compare(model)(np.float32([INF, -INF, 2]))
    assert result.tolist() == [np.finfo("float32").max, 1, 2]


def test_nan_passes_every_activation(make_model, compile_and_compare):
    unary = "Relu LeakyRelu HardSigmoid HardSwish Elu Selu Erf Tanh Sigmoid Softplus"
    operands = {name: (name, ["x"]) for name in unary.split()}
    operands |= {"Clip": ("Clip", ["x", "low", "high"]), "Max0": ("Max", ["low", "x"])}
    operands |= {name: (name, ["x", "other"]) for name in ("Max", "Min")}
    operands |= {"MaxRow": ("Max", ["x", "row"])}
    nodes = [node(operator, inputs, [name]) for name, (operator, inputs) in operands.items()]
    constants = {"low": np.float32(-1), "high": np.float32(1), "row": (40,)}
    outputs = dict.fromkeys(operands, "float32")
    model = make_model(nodes, {"x": [40], "other": [40]}, constants, outputs=outputs)
    x, other = np.resize(np.float32([1, NAN, -2, 3]), 40), np.resize(np.float32([NAN, 0, 1]), 40)
    results = zip(
        compile_and_compare(model)(x, other), theirs(model, x=x, other=other), strict=True
    )
    for name, (ours, right) in zip(operands, results, strict=True):
        assert np.isnan(right).any(), name
        np.testing.assert_allclose(ours, right, 1e-4, err_msg=name)


def test_a_nan_in_the_given_inputs_is_no_obstacle(make_model, compile_and_compare):
    model, x = make_model([node("Relu", ["x"], ["y"])], {"x": [2]}), np.array([NAN, -1])
    ours = compile_and_compare(model, inputs={"x": x})(x.astype("float32"))
    np.testing.assert_array_equal(ours, [NAN, 0])


def test_the_extremes_of_masked_rows(make_model, compile_and_compare):
    nodes = [node(name, ["x"], [name], axis=1) for name in ("ArgMax", "ArgMin", "Hardmax")]
    nodes += [node("ArgMax", ["x"], ["last"], axis=1, select_last_index=1)]
    nodes += [node(name, ["x"], [name], axes=[1]) for name in ("ReduceMax", "ReduceMin")]
    outputs = {n.output[0]: "int64" if "Arg" in n.op_type else "float32" for n in nodes}
    model, lowest = make_model(nodes, {"x": [4, 3]}, outputs=outputs), np.finfo("float32").min
    x = np.float32([[1, 3, 3], [-INF] * 3, [INF] * 3, [-INF, lowest, -INF]])
    for ours, right in zip(compile_and_compare(model)(x), theirs(model, x=x), strict=True):
        np.testing.assert_array_equal(ours, right)


@pytest.mark.parametrize(
    ("operator", "attributes", "affine", "rows"),
    [
        ("GroupNormalization", {"num_groups": 2}, 4, 2),
        ("InstanceNormalization", {}, 4, 4),
        ("LayerNormalization", {}, 256, 4 * 16),
        ("MeanVarianceNormalization", {}, 0, 4),
    ],
)
def test_a_norm_is_exact_far_from_zero(
    operator, attributes, affine, rows, make_model, compile_and_compare
):
    constants = {"scale": np.ones(affine, "f"), "bias": np.zeros(affine, "f")} if affine else {}
    nodes = [node(operator, ["x", *constants], ["y"], **attributes)]
    model = make_model(nodes, {"x": [1, 4, 16, 256]}, constants, opset=21)
    x = np.random.default_rng(0).standard_normal((1, 4, 16, 256), "float32") + 10_000
    wide = x.astype("float64").reshape(rows, -1)
    exact = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    np.testing.assert_allclose(compile_and_compare(model)(x).reshape(rows, -1), exact, atol=2e-4)


def test_a_model_whose_rounding_exceeds_the_tolerance_is_judged_in_float64(make_model, target):
    """Half of a sum's large terms cancel the others, so its order decides the last digits."""
    half = np.random.default_rng(0).standard_normal((512, 16), "float32")
    nodes = [node("Concat", ["x", "x"], ["twice"], axis=1), node("MatMul", ["twice", "w"], ["y"])]
    model = make_model(nodes, {"x": [16, 512]}, {"w": np.vstack([half, -0.999 * half])})
    lowered = read_workload(model, target).model
    assert not check(lowered, None, target)
    exact = lowered.reference.run_exactly(lowered.reference.inputs)
    assert exact[0].dtype == "float64"
    assert lowered.reference.mismatch([lowered.reference.outputs[0] * np.float32(1.05)])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_remainder_of_floats(dtype, make_model, compile_and_compare):
    inputs = dict.fromkeys("ab", ([6], dtype))
    model = make_model([node("Mod", ["a", "b"], ["y"], fmod=1)], inputs, outputs={"y": dtype})
    a, b = np.array([[6e4, -4, 5, -0.0, 7.5, INF], [1e-3, 2, INF, 3, -2, 1]], dtype)
    ours, (right,) = compile_and_compare(model)(a, b), theirs(model, a=a, b=b)
    np.testing.assert_array_equal(ours, right)
    assert (np.signbit(ours) == np.signbit(right))[:-1].all()


@pytest.mark.parametrize(
    ("operator", "attributes", "right"), [("Div", {}, -3), ("Mod", {}, 1), ("Mod", {"fmod": 1}, -1)]
)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division(operator, attributes, right, dtype, make_model, compile_and_compare):
    nodes = [node("Add", ["n", "one"], ["d"]), node(operator, ["x", "d"], ["y"], **attributes)]
    inputs, constants = dict.fromkeys("xn", ([2], dtype)), {"one": np.array(1, dtype)}
    library = compile_and_compare(make_model(nodes, inputs, constants, outputs={"y": dtype}))
    x = np.array([-7, np.iinfo(dtype).min], dtype)
    assert library(x, np.array([1, -2], dtype))[0] == right  # x86 traps on the second, too
    with pytest.raises(InputError, match="divided by 0"):
        library(x, np.array([1, -1], dtype))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_branch_that_no_drawn_input_takes_is_checked(depth, make_model, target, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Sin", lambda node: node.inputs[0])
    wrong = node("Sin", ["x"], ["wrong"])
    for name in ["inner", "y"][-depth:]:
        sides = {
            "then_branch": branch(wrong),
            "else_branch": branch(node("Cos", ["x"], [f"plain_{name}"])),
        }
        wrong = node("If", ["is_high"], [name], **sides)
    nodes = [node("Equal", ["rate", "high"], ["is_high"]), wrong]
    constants = {"high": np.array(16000)}
    model = make_model(nodes, {"x": [1, 1, 8, 8], "rate": ([], "int64")}, constants, opset=18)
    with pytest.raises(InputError, match=r"the then_branch of node .* taken, output 'y' differs"):
        read_workload(model, target)


def test_convolutions_in_branches(make_model, compile_and_compare):
    sides = {
        f"{side}_branch": branch(node("Conv", ["a", side], [f"{side}_out"], pads=[1] * 4))
        for side in ("then", "else")
    }
    nodes = [node("Relu", ["x"], ["a"]), node("If", ["c"], ["b"], **sides)]
    constants = dict.fromkeys(("then", "else"), (32, 32, 3, 3))
    inputs = {"x": [1, 32, 16, 16], "c": ([], "bool")}
    model = make_model([*nodes, node("Neg", ["b"], ["y"])], inputs, constants)
    library, x = compile_and_compare(model), np.ones((1, 32, 16, 16), "float32")
    for c in np.array(True), np.array(False):
        np.testing.assert_allclose(library(x, c), theirs(model, x=x, c=c)[0], atol=5e-3)


def test_a_float16_clip_of_an_old_opset(make_model, compile_and_compare):
    nodes, half = [node("Clip", ["x"], ["y"], min=-0.5, max=0.5)], {"y": "float16"}
    library = compile_and_compare(make_model(nodes, {"x": ([3], "float16")}, outputs=half, opset=9))
    assert library(np.float16([-2, 0.25, 2])).tolist() == [-0.5, 0.25, 0.5]


def test_skip_layer_normalization(make_model, compile_and_compare):
    operands, outputs = ["x", "skip", "scale", "bias"], ["y", "", "", "sum"]
    nodes = [node("SkipLayerNormalization", operands, outputs, domain="com.microsoft")]
    inputs, constants = (
        {key: [1, 3, 32] for key in operands[:2]},
        dict.fromkeys(operands[2:], (32,)),
    )
    model = make_model(nodes, inputs, constants, outputs={"y": "float32", "sum": "float32"})
    model.opset_import.append(make_opsetid("com.microsoft", 1))
    compile_and_compare(model)


def test_operators_on_images_are_not_probed_with_masks(make_model, compile_and_compare):
    nodes = [node("GridSample", ["x", "grid"], ["a"]), node("Softmax", ["a"], ["y"])]
    compile_and_compare(make_model(nodes, {"x": [1, 1, 4, 4], "grid": [1, 3, 3, 2]}))


def test_a_batch_norm_in_training_mode(make_model, compile_and_compare):
    constants, names = dict.fromkeys("abmv", (3,)), ["y", "mean", "variance"]
    nodes = [node("BatchNormalization", ["x", *constants], names, training_mode=1)]
    outputs = dict.fromkeys(names, "float32")
    compile_and_compare(make_model(nodes, {"x": [2, 3, 4]}, constants, outputs=outputs))


def test_nan_and_infinity_in_signs_sorts_and_sums(make_model, compile_and_compare):
    nodes = [node("Sign", ["x"], ["sign"]), node("TopK", ["x", "k"], ["top", "at"])]
    nodes += [node("ReduceLogSumExp", ["x"], ["y"], axes=[1])]
    outputs = dict.fromkeys(["sign", "top", "y"], "float32")
    model = make_model(nodes, {"x": [2, 5]}, {"k": np.array([2])}, outputs=outputs)
    sign, top, y = compile_and_compare(model)(np.float32([[1, NAN, 3, 2, 5], [1, INF, 2, 0, 0]]))
    np.testing.assert_array_equal(sign[0], [1, NAN, 1, 1, 1])
    np.testing.assert_array_equal(top, [[NAN, 5], [INF, 2]])
    np.testing.assert_array_equal(y, [[NAN], [INF]])


def test_a_model_that_needs_special_inputs_asks_for_them(make_model, target):
    shifted = [node("Sub", ["i", "far"], ["j"]), node("Gather", ["x", "j"], ["a"])]
    sides = {"then_branch": branch(node("Neg", ["x"], ["b"])), "else_branch": branch(*shifted)}
    inputs, far = {"x": [2], "i": ([2], "int64"), "c": ([], "bool")}, {"far": np.array(1000)}
    for nodes, name in (shifted, "a"), ([node("If", ["c"], ["y"], **sides)], "y"):
        model = make_model(nodes, inputs, far, outputs={name: "float32"})
        with pytest.raises(InputError, match="--inputs"):
            read_workload(model, target)
        read_workload(model, target, inputs={"i": np.array([1000, 1001])})
