"""A repeated step as one loop of a program."""

import numpy as np
import pytest
from model_fixtures import body
from onnx.helper import make_node as node

from tvm_droplet.compiler.variants import schedule
from tvm_droplet.program import models
from tvm_droplet.program.steps import Loop
from tvm_droplet.tuner.reading import read_workload


def swapping_scan(suffix):
    """Each state is made of the other, so a turn must not write over what it reads."""
    steps = [
        node("Add", ["b", "row"], ["next_a"]),
        node("Identity", ["a"], ["next_b"]),
        node("Sub", ["a", "b"], ["out"]),
    ]
    graph = body(
        steps,
        dict.fromkeys(["a", "b", "row"], "float32"),
        dict.fromkeys(["next_a", "next_b", "out"], "float32"),
    )
    outputs = [f"{name}{suffix}" for name in ("a", "b", "y")]
    return node("Scan", ["p", "q", f"x{suffix}"], outputs, body=graph, num_scan_inputs=1)


@pytest.fixture
def scans(make_model):
    nodes, inputs = [swapping_scan(2), swapping_scan(35)], {"x2": [2, 3], "x35": [35, 3]}
    outputs = {name: "float32" for scan in nodes for name in scan.output}
    return make_model(nodes, {"p": [3], "q": [3], **inputs}, outputs=outputs)


def test_even_and_odd_numbers_of_turns_are_one_step_each(scans, target):
    program = schedule(read_workload(scans, target).model, None, target).program
    assert sorted(step.times for step in program.steps if isinstance(step, Loop)) == [2, 35]
    assert set(program.calls()) == {2, 35}


@pytest.mark.parametrize("on_tvms_machine", [False, True])
def test_the_states_alternate_and_the_rows_are_stacked(
    on_tvms_machine, scans, compile_library, monkeypatch
):
    if on_tvms_machine:  # as for a GPU
        monkeypatch.setattr(models, "has_native_runtime", lambda _: False)
    p, q, x = np.float32([1, 2, 3]), np.float32([7, 5, 9]), np.arange(105, dtype="float32")
    x, expected = x.reshape(35, 3), []
    for count in 2, 35:
        a, b, rows = p, q, []
        for row in x[:count]:
            rows.append(a - b)
            a, b = b + row, a
        expected += [a, b, rows]
    for actual, right in zip(compile_library(scans)(p, q, x[:2], x), expected, strict=True):
        np.testing.assert_array_equal(actual, right)
