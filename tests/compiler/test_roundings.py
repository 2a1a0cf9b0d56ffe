"""Arithmetic is folded only where nothing can see it, and NaN and infinity survive."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx.parser import parse_model

from tvm_droplet.frontend.onnx.sessions import reference_outputs
from tvm_droplet.graph.relax_graph import call_counts
from tvm_droplet.tuner.reading import read_workload

NAN, INF = np.nan, np.inf
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "seven": 7, "ten": 10, "hundred": 100}
NUMBERS |= {"most": 0.7, "big": 1.5 * 2**23, "less_big": -1.5 * 2**23, "huge": 1e30, "tiny": 1e-30}


def formulas(shape, **results):
    """One model with an output for each formula, whose last statement assigns to ``$``."""
    numbers = ", ".join(f"float {name} = {{{float(value)!r}}}" for name, value in NUMBERS.items())
    inputs = ", ".join(f"float{shape or ''} {name}" for name in "xy")
    outputs = ", ".join(f"float{shape or ''} {name}_" for name in results)
    body = "\n".join(text.replace("$", f"{name}_") for name, text in results.items())
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return parse_model(f"{header} formulas ({inputs}) => ({outputs}) <{numbers}> {{ {body} }}")


def assert_equal_to_theirs(library, model, **feeds):
    pairs = zip(library.run(feeds), reference_outputs(model, feeds), strict=True)
    for output, (ours, theirs) in zip(model.graph.output, pairs, strict=True):
        np.testing.assert_array_equal(ours, theirs, err_msg=output.name)


def test_steps_see_the_models_own_roundings(compile_library):
    model = formulas(
        [64],
        cast="$a = Mul(x, ten) $b = Div($a, hundred) $c = Cast<to=7>($b) $ = Cast<to=1>($c)",
        floor="$a = Div(x, seven) $b = Div($a, ten) $c = Mul($b, hundred) $ = Floor($c)",
        moved="$a = Mul(y, most) $b = Div($a, seven) $c = Concat<axis=0>($b, x) "
        "$d, $e = Split<num_outputs=2>($c) $f = Mul($d, ten) $ = Ceil($f)",
        fused="$a = Mul(x, most) $b = Sub($a, seven) $ = Floor($b)",
        compared="$a = Mul(x, three) $b = Div($a, three) $c = Equal($b, y) $ = Cast<to=1>($c)",
        inverse="$a = Div(one, y) $b = Mul($a, y) $ = Floor($b)",
        trick="$a = Div(y, seven) $b = Add($a, big) $ = Sub($b, big)",
        added_trick="$a = Mul(y, most) $b = Add($a, big) $ = Add($b, less_big)",
    )
    x, y = np.arange(64, dtype="float32") * 10, np.arange(40, 104, dtype="float32")
    library = compile_library(model)
    assert library(x, y)[0].tolist() == list(range(64))
    assert_equal_to_theirs(library, model, x=x, y=y)


@pytest.mark.parametrize("shape", [[], [6, 19]])
def test_nan_and_infinity_survive(shape, compile_library):
    model = formulas(
        shape,
        times_zero="$ = Mul(x, zero)",
        zero_over="$ = Div(zero, x)",
        over_zero="$ = Div(x, zero)",
        scaled_to_zero="$a = Mul(y, two) $ = Mul($a, zero)",
        less_itself="$ = Sub(x, x)",
        there_and_back="$a = Add(x, y) $ = Sub($a, y)",
        chosen="$a = Less(y, one) $b = Where($a, y, x) $ = Sub($b, x)",
        equals_itself="$a = Equal(x, x) $ = Cast<to=1>($a)",
        unequal="$a = Equal(x, y) $b = Not($a) $ = Cast<to=1>($b)",
        not_less="$a = Less(x, two) $b = Not($a) $ = Cast<to=1>($b)",
        either="$a = Less(x, y) $b = LessOrEqual(y, x) $c = Or($a, $b) $ = Cast<to=1>($c)",
        neither="$a = Less(x, one) $b = GreaterOrEqual(x, one) $c = Where($b, two, three) "
        "$ = Where($a, one, $c)",
        as_truth="$a = Cast<to=9>(x) $ = Cast<to=1>($a)",
        overflow="$a = Mul(x, huge) $b = Mul($a, huge) $ = Mul($b, tiny)",
    )
    library, values = compile_library(model), np.float32([NAN, INF, -INF, 0, 1, -2.5])
    for shift in range(6):
        x = np.resize(np.roll(values, shift), shape)
        y = np.resize(np.roll(values[:5], 2 * shift), shape)
        assert_equal_to_theirs(library, model, x=x, y=y)


def test_whole_numbers_stay_whole_through_filters_and_pooling(make_model, compile_library):
    """As in counting a pixel's neighbours. Winograd's sums would be a little off."""
    nodes = [
        node("Conv", ["x", "ones"], ["count"], pads=[1] * 4),
        node("Floor", ["count"], ["y"]),
        node("Conv", ["x", "ones"], ["sum"], pads=[1] * 4, strides=[2, 2]),
        node("Mul", ["sum", "tenth"], ["scaled"]),
        node("Floor", ["scaled"], ["z"]),
        node("Conv", ["x", "mixing"], ["mixed"]),
        node("AveragePool", ["mixed"], ["mean"], kernel_shape=[7, 7], strides=[1, 1]),
        node("Floor", ["mean"], ["m"]),
    ]
    constants = {"ones": np.ones((32, 32, 3, 3), "f"), "tenth": np.full((32, 1, 1), 0.1, "f")}
    constants["mixing"] = np.tri(32, dtype="f")[:, :, None, None]
    outputs = dict.fromkeys("yzm", "float32")
    model = make_model(nodes, {"x": [1, 32, 24, 24]}, constants, outputs=outputs)
    x = np.random.default_rng(0).integers(0, 9, (1, 32, 24, 24)).astype("float32")
    assert_equal_to_theirs(compile_library(model), model, x=x)


def test_learned_layers_before_an_index_keep_their_speed(make_model, target):
    nodes = [
        node("Conv", ["x", "v"], ["a"], pads=[1] * 4),
        node("Mul", ["a", "scale"], ["b"]),
        node("Conv", ["b", "w"], ["c"], pads=[1] * 4),
        node("ArgMax", ["c"], ["d"], axis=1),
        node("Cast", ["d"], ["y"], to=TensorProto.FLOAT),
    ]
    constants = {"v": (32, 32, 3, 3), "w": (32, 32, 3, 3), "scale": (32, 1, 1)}
    model = read_workload(make_model(nodes, {"x": [1, 32, 16, 16]}, constants), target).model
    assert call_counts(model.mod)["winograd_1"] == 2
