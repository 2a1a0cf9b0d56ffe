"""What a refusal names, and cutting a model before it."""

import shlex

import numpy as np
import onnx
import pytest
from model_fixtures import branch
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.errors import InputError
from tvm_droplet.measure.libraries import compare
from tvm_droplet.tuner.reading import read_workload


@pytest.fixture
def detector(make_model):
    nodes = [
        node("Abs", ["x"], ["all boxes"]),
        node("MatMul", ["w", "x"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=[0, 2, 1]),
        node("Sigmoid", ["b"], ["scores"]),
        node("NonMaxSuppression", ["all boxes", "scores", "most"], ["kept"], "nms"),
        node("Mul", ["kept", "most"], ["y"]),
    ]
    inputs = {"x": [1, 6, 4], "most": ([1], "int64")}
    return make_model(nodes, inputs, {"w": (6, 6)}, outputs={"y": "int64"})


def test_every_cause_is_named_at_once(make_model, target, capfd):
    sides = {
        "then_branch": branch(node("RandomNormalLike", ["x"], ["r"])),
        "else_branch": branch(node("Neg", ["x"], ["n"])),
    }
    nodes = [
        node("Det", ["x"], ["a"]),
        node("NonZero", ["a"], ["b"], "where"),
        node("NonZero", ["x"], ["c"], "elsewhere"),
        node("Cast", ["b"], ["d"], to=1),
        node("Multinomial", ["d"], ["e"]),
        node("If", ["flag"], ["y"], **sides),
    ]
    outputs = {"c": "int64", "e": "int32", "y": "float32"}
    with pytest.raises(InputError) as caught:
        read_workload(
            make_model(nodes, {"x": [3, 2, 2], "flag": ([], "bool")}, outputs=outputs), target
        )
    assert str(caught.value) == (
        "the model uses operators that are not supported: Det, Multinomial, RandomNormalLike; node "
        "'where' (NonZero), like 1 more, is not supported: its output's shape depends on data"
    )
    assert capfd.readouterr() == ("", "")


def test_the_flag_that_a_refusal_shows_makes_a_library(detector, tmp_path, capsys):
    onnx.save(detector, path := tmp_path / "detector.onnx")
    command = [
        "tune",
        str(path),
        "--trials",
        "0",
        "--work-dir",
        str(tmp_path),
        "-o",
        str(tmp_path / "d.so"),
    ]
    assert main(command) != 0
    flag = shlex.split(capsys.readouterr().err.rpartition(" with ")[2])
    assert flag == ["--outputs", "all boxes,scores"]
    assert main([*command, *flag, "--shape", "most=1"]) == 0
    boxes, scores = tvm_droplet.load(tmp_path / "d.so")(np.zeros((1, 6, 4), "float32"))
    assert not boxes.any() and scores.shape == (1, 4, 6) and np.allclose(scores, 0.5)
    assert compare(tmp_path / "d.so", path, duration=0.1).ratio > 0


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["score"], "no value 'score'.*scores"), (["a", "a"], "twice"), ("scores", "a list of names")],
)
def test_bad_outputs(outputs, message, detector, target):
    with pytest.raises(InputError, match=message):
        read_workload(detector, target, outputs=outputs)
