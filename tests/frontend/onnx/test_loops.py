"""Recurrent layers, Scan and Loop."""

import numpy as np
import pytest
from model_fixtures import body, branch
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.errors import InputError
from tvm_droplet.graph.relax_graph import calls_of
from tvm_droplet.tuner.reading import read_workload

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
COUNTED = {"i": "int64", "go": "bool", "state": "float32"}
AGAIN = node("Identity", ["go"], ["again"])


def recurrent(make_model, kind, steps=19, sides=1, has_all_inputs=False, **attributes):
    rng, rows, is_lstm = np.random.default_rng(0), GATES[kind] * 4, kind == "LSTM"
    shapes = {"w": (rows, 3), "r": (rows, 4), "b": (2 * rows,), "p": (12,)}
    constants = {k: rng.normal(0, 0.3, (sides, *v)).astype("float32") for k, v in shapes.items()}
    names, inputs = ["x", "w", "r", "b"], {"x": [steps, 2, 3]}
    if has_all_inputs:
        names += ["lengths", "h", "c", "p"][: 4 if is_lstm else 2]
        inputs |= {"lengths": ([2], "int32"), "h": [sides, 2, 4]} | (
            {"c": [sides, 2, 4]} if is_lstm else {}
        )
    outputs = dict.fromkeys(["y", "last_h", "last_c"][: 2 + is_lstm], "float32")
    layer = node(kind, names, list(outputs), hidden_size=4, **attributes)
    return make_model([layer], inputs, constants, outputs=outputs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"direction": "bidirectional", "sides": 2, "has_all_inputs": True}),
        ("LSTM", {"steps": 1, "clip": 0.5, "input_forget": 1}),
        ("GRU", {"direction": "reverse", "linear_before_reset": 1, "has_all_inputs": True}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", {"direction": "bidirectional", "sides": 2, "activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_layers(kind, options, make_model, compile_and_compare):
    compile_and_compare(recurrent(make_model, kind, **options))


def test_a_thousand_steps_are_compiled_once_and_their_matmul_is_tuned(
    make_model, tmp_path, target, assert_agrees
):
    model = recurrent(make_model, "LSTM", steps=1000)
    workload = read_workload(model, target)
    assert len(calls_of(workload.model.mod, "call_tir")) < 30
    assert sorted(task.calls for task in workload.tasks) == [1, 1000]
    tvm_droplet.tune(workload, trials=8, work_dir=tmp_path, progress=False).export(
        tmp_path / "m.so"
    )
    assert_agrees(tvm_droplet.load(tmp_path / "m.so"), model, workload)


def test_a_scan_backwards_along_another_axis(make_model, compile_and_compare):
    steps = [
        node("Mul", ["state", "decay"], ["a"]),
        node("Add", ["a", "row"], ["next"]),
        node("Neg", ["next"], ["out"]),
    ]
    graph = body(
        steps, dict.fromkeys(["state", "row"], "float32"), dict.fromkeys(["next", "out"], "float32")
    )
    ways = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    nodes = [
        node("Sigmoid", ["first"], ["decay"]),
        node("Scan", ["first", "x"], ["last", "y"], body=graph, num_scan_inputs=1, **ways),
    ]
    outputs = {"last": "float32", "y": "float32"}
    compile_and_compare(make_model(nodes, {"first": [3], "x": [3, 37]}, outputs=outputs))


def looping(make_model, steps, count, **constants):
    graph = body(steps, COUNTED, {"again": "bool", "next": "float32"})
    nodes = [node("Loop", ["n", "true", "x"], ["y"], "loop", body=graph)]
    return make_model(
        nodes, {"x": [4]}, {"n": np.array(count), "true": np.array(True), **constants}
    )


@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_loop_reads_its_step_number(count, make_model, compile_and_compare):
    steps = [
        AGAIN,
        node("Gather", ["table", "i"], ["row"]),
        node("Add", ["state", "row"], ["next"]),
    ]
    compile_and_compare(looping(make_model, steps, count, table=(300, 4)))


def test_a_loop_whose_state_grows_until_a_known_step(make_model, compile_and_compare):
    steps = [
        node("Less", ["i", "end"], ["again"]),
        node("Concat", ["state", "x"], ["next"], axis=0),
    ]
    library = compile_and_compare(looping(make_model, steps, 2**63 - 1, end=np.array(2)))
    assert library(np.ones(4, "float32")).shape == (16,)


def test_a_branch_in_a_loop(make_model, compile_and_compare):
    sides = {
        "then_branch": branch(node("Neg", ["state"], ["a"])),
        "else_branch": branch(node("Cos", ["state"], ["b"])),
    }
    steps = [AGAIN, node("Less", ["i", "end"], ["early"]), node("If", ["early"], ["next"], **sides)]
    compile_and_compare(looping(make_model, steps, 100, end=np.array(97)))


def test_a_loop_ends_by_its_values_or_by_a_count_from_the_call(make_model, compile_library):
    steps = [
        node("Add", ["state", "state"], ["next"]),
        node("ReduceSum", ["next"], ["sum"], keepdims=0),
        node("Less", ["sum", "enough"], ["again"]),
    ]
    graph = body(steps, COUNTED, {"again": "bool", "next": "float32"})
    model = make_model(
        [node("Loop", ["n", "true", "x"], ["y"], body=graph)],
        {"n": ([], "int64"), "x": [1]},
        {"true": np.array(True), "enough": np.float32(100)},
    )
    library = compile_library(model, inputs={"n": np.int64(5)})
    calls = [(1000, 1), (3, 1), (0, 1), (-2, 1), (1000, 60), (20, -1)]
    results = [library(np.int64(n), np.float32([x])).item() for n, x in calls]
    assert results == [128, 8, 1, 1, 120, -(2**20)]


def test_a_loop_that_collects_as_many_rows_as_its_values_say_is_refused(make_model, target):
    steps = [
        node("Tanh", ["state"], ["next"]),
        node("Neg", ["next"], ["row"]),
        node("ReduceSum", ["next"], ["sum"], keepdims=0),
        node("Greater", ["sum", "one"], ["again"]),
    ]
    graph = body(steps, COUNTED, {"again": "bool", "next": "float32", "row": "float32"})
    nodes = [node("Loop", ["n", "true", "x"], ["last", "y"], "loop", body=graph)]
    constants = {"n": np.array(9), "true": np.array(True), "one": np.float32(1)}
    with pytest.raises(InputError, match=r"'loop' \(Loop\) .* depends on data"):
        read_workload(make_model(nodes, {"x": [4]}, constants), target)
