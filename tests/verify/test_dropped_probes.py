"""A probe is dropped only where the model is shown to be as unstable, and the user is told."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from model_fixtures import branch
from onnx import TensorProto
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.compiler.lowering import lower
from tvm_droplet.frontend.onnx.read import read_onnx
from tvm_droplet.runtime.dimensions import Dimension
from tvm_droplet.shapes.ranges import awkward_sizes
from tvm_droplet.verify.reference import Verdict


def probe_of(model, name):
    lowered = replace(model.reference, tolerance=model.reference.tolerance._replace(relative=1e-3))
    return next(probe for probe in model.probes(lowered) if probe.case == name)


@pytest.fixture(scope="module")
def stepped(make_model):
    """Large sums have only a few bits after the point, and their terms' order decides the last."""
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Cast", ["a"], ["y"], to=TensorProto.INT64)]
    return make_model(nodes, {"x": [2, 2500]}, {"w": (2500, 32)}, outputs={"y": "int64"})


def test_an_unstable_model_is_written_but_not_called_verified(stepped, tmp_path, capsys, caplog):
    onnx.save(stepped, tmp_path / "model.onnx")
    command = ["tune", str(tmp_path / "model.onnx"), "--trials", "0", "-o", str(tmp_path / "m.so")]
    command += ["--work-dir", str(tmp_path / "run")]
    assert main(command) == 0
    assert "verified" not in (printed := capsys.readouterr().out) and "only in part" in printed
    assert main([*command, "--json"]) == 0
    assert "the probe with" in json.loads(capsys.readouterr().out)["unchecked"][0]
    assert "m.so is not verified" in caplog.text


def test_instability_excuses_no_more_than_its_own_size(stepped):
    probe = probe_of(read_onnx(stepped, {}, {}), "values far from zero")
    (one_off,) = (output.copy() for output in probe.outputs)
    one_off[0, 0] += 1
    assert probe.verdict([one_off]).dropped
    assert probe.verdict([probe.outputs[0] + 100]).fault


def test_exact_arithmetic_is_never_unstable(make_model):
    nodes = [node("Div", ["x", "ten"], ["a"]), node("Floor", ["a"], ["y"])]
    model = make_model(nodes, {"x": [64]}, {"ten": np.float32(10)})
    probe = probe_of(read_onnx(model, {}, {}), "exact multiples")
    ours = np.floor(np.nextafter(probe.inputs["x"] / np.float32(10), -np.inf))
    assert probe.verdict([ours]).fault


def test_a_nan_that_the_model_makes_may_survive_a_maximum(make_model):
    nodes = [node("Sqrt", ["x"], ["a"]), node("ArgMax", ["a"], ["y"], axis=1)]
    model = read_onnx(make_model(nodes, {"x": [64, 8]}, outputs={"y": "int64"}), {}, {})
    probe = probe_of(model, "large values")
    with np.errstate(invalid="ignore"):
        roots = np.sqrt(probe.inputs["x"])
    for either in roots, np.nan_to_num(roots, nan=-1):
        assert not probe.verdict([either.argmax(1, keepdims=True)]).fault


def test_a_model_that_is_wrong_as_a_whole_is_refused_though_every_node_is_right(make_model, target):
    limits = {"six": np.float32(6)}
    right = read_onnx(make_model([node("Abs", ["x"], ["y"])], {"x": [8]}), {}, {})
    capped = [node("Abs", ["x"], ["a"]), node("Min", ["a", "six"], ["y"])]
    wrong = read_onnx(make_model(capped, {"x": [8]}, limits), {}, {})
    with pytest.raises(tvm_droplet.InputError, match="not supported: with large values"):
        lower(replace(right, mod=wrong.mod), target)


def test_a_branch_that_never_ran_is_named(make_model, tmp_path, caplog):
    sides = {
        "then_branch": branch(node("Relu", ["x"], ["a"])),
        "else_branch": branch(node("Gather", ["x", "at"], ["b"])),
    }
    nodes = [node("Add", ["n", "far"], ["at"]), node("If", ["c"], ["y"], name="choice", **sides)]
    inputs = {"x": [4], "n": ([4], "int64"), "c": ([], "bool")}
    model = make_model(nodes, inputs, {"far": np.array(1000)})
    result = tvm_droplet.tune(model, work_dir=tmp_path, trials=0, inputs={"c": np.array(True)})
    for write in result.export, result.deploy:
        result.unchecked = []
        write(tmp_path / "net")
        assert len(result.unchecked) == 1 and "else_branch" in result.unchecked[0]
    assert "is not verified" in caplog.text


def test_sizes_that_are_equal_or_multiples_of_eight_are_checked():
    points = awkward_sizes([Dimension("a", 1, 30, 1, 4), Dimension("b", 5, 500, 1, 50)], 0)
    assert {"a": 8, "b": 8} in points and {"a": 5, "b": 5} in points


def test_other_sizes_get_other_values_where_the_first_are_unstable(make_model):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Cast", ["a"], ["y"], to=TensorProto.INT64)]
    weights = {"w": np.random.default_rng(0).normal(0, 1e4, (600, 32)).astype("float32")}
    source = make_model(nodes, {"x": ["n", 600]}, weights, outputs={"y": "int64"}, opset=23)
    model = read_onnx(source, {"n": "4..8"}, {})
    sized, seen = next(iter(model.ranges.references(model.reference))), []

    def run(inputs, *, error):
        (result,) = model.run(inputs)
        result[0, 0] += error if not seen else 0
        seen.append(inputs)
        return [result]

    assert sized.judge(partial(run, error=1)) == Verdict() and len(seen) == 2
    seen.clear()
    assert sized.judge(partial(run, error=100_000)).fault and len(seen) == 1


def test_a_tiny_cache_beside_ordinary_new_entries_is_no_instability(make_model):
    nodes = [node("MatMul", ["ones", "w"], ["a"]), node("Add", ["a", "x"], ["new"])]
    nodes.append(node("Concat", ["past", "new"], ["y"], axis=0))
    weights = {"ones": np.ones((1, 64), "float32"), "w": (64, 256)}
    model = make_model(nodes, {"past": [9, 256], "x": [1, 256]}, weights)
    probe = probe_of(read_onnx(model, {}, {}), "tiny values")
    (output,) = (x.copy() for x in probe.outputs)
    size, nearest_zero = np.abs(output[-1]).mean(), np.abs(output[-1]).argmin()
    output[-1, nearest_zero] += 1e-4 * size
    assert probe.verdict([output]) == Verdict()
    output[-1, nearest_zero] += 1e-2 * size
    assert probe.verdict([output]).fault
