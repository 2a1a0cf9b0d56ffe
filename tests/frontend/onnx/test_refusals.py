"""What a refusal names, and cutting a model before or after it."""

import shlex

import numpy as np
import onnx
import pytest
from model_fixtures import branch, parsed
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
        node("RandomUniformLike", ["x"], ["a"]),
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
        "the model uses operators that are not supported: Multinomial, RandomNormalLike, "
        "RandomUniformLike; node 'where' (NonZero), like 1 more, is not supported: its output's "
        "shape depends on data; tvm_droplet.InferenceSession leaves such nodes to ONNX Runtime"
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


@pytest.fixture
def synthesiser():
    """Its heavy part follows a length that depends on data."""
    model = parsed(
        """(float[9] durations) => (float[] sound) {
            places = NonZero(durations)  real = Cast<to = 1>(places)
            frames = Unsqueeze(real, first)  wide = Conv<pads = [1, 1]>(frames, w)
            sound = Tanh(wide)
        }""",
        first=[0],
        w=(4, 1, 3),
    )
    model.graph.node[0].name = "align"
    return model


def test_a_model_starts_where_its_refusal_says(synthesiser, tmp_path, capsys):
    onnx.save(synthesiser, path := tmp_path / "voice.onnx")
    command = f"tune {path} --trials 0 --work-dir {tmp_path} -o {tmp_path}/v.so".split()
    assert main(command) != 0
    refusal = capsys.readouterr().err
    assert "'align' (NonZero)" in refusal and "--outputs" not in refusal  # no layer is before it
    assert shlex.split(refusal.rpartition(" with ")[2]) == ["--start-at", "frames"]
    assert main([*command, "--start-at", "frames", "--shape", "frames=1x1x1..9"]) == 0
    library, w = tvm_droplet.load(tmp_path / "v.so"), synthesiser.graph.initializer[1]
    taps = onnx.numpy_helper.to_array(w)[:, 0]
    sound = library.run({"frames": np.float32([[[0, 1, 0]]])})[0]
    np.testing.assert_allclose(sound[0], np.tanh(taps[:, ::-1]), atol=1e-6)


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ({"start_at": ["frame"]}, "no value 'frame'.*frames"),
        ({"start_at": ["wide"], "outputs": ["wide"]}, "both start and end at 'wide'"),
        ({"start_at": ["wide"], "outputs": ["real"]}, "do not depend on 'wide'"),
        ({"start_at": "frames"}, "a list of names"),
    ],
)
def test_bad_starts(cuts, message, synthesiser, target):
    with pytest.raises(InputError, match=message):
        read_workload(synthesiser, target, **cuts)


def test_the_advice_for_a_deep_decoder_is_short_and_fixes_the_size_of_a_head(make_model, target):
    caches = {f"cache{n}": [1, 4, "past", "head"] for n in range(60)}
    model = make_model([node("Sum", list(caches), ["y"])], caches)
    with pytest.raises(InputError) as caught:
        read_workload(model, target, shapes={"past": "0..9"})
    assert str(caught.value).endswith("for example --shape head=64")
    with pytest.raises(InputError) as caught:
        read_workload(model, target)
    assert len(str(caught.value)) < 200
