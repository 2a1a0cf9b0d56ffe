"""From a tolerance and examples to a library that keeps it."""

import copy
import json
import shutil
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from model_fixtures import parsed

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.cpu.arithmetics import INT8, INT16
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.errors import InputError, TuningError
from tvm_droplet.report.mixtures import offers_in
from tvm_droplet.runtime import deployed
from tvm_droplet.tuner.mixture_trials import MixtureTrials
from tvm_droplet.verify.allowed_error import USELESS, error_of, relative_error
from tvm_droplet.workdir.models import read_models

CPU = Cpu.of(tvm_droplet.host_target())
pytestmark = [
    pytest.mark.usefixtures("warm_workers"),
    pytest.mark.skipif(not INT16.microkernel_on(CPU), reason="this CPU has no 16-bit products"),
]
MODEL = parsed(
    "(float[40, 64] x) => (float[] y)"
    "{ a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Tanh(c) y = MatMul(d, w) }",
    **{"u": (64, 96), "v": (96, 96), "w": (96, 32)},
)
QUICK = {"trials": 1, "progress": False}


def feeds(count, seed=0, rows=40):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((rows, 64), "float32")} for _ in range(count)]


def worst_error(library, examples, model=MODEL):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return max(error_of(library.run(x), session.run(None, x)) for x in examples)


@pytest.fixture(scope="module", autouse=True)
def steady_clock():
    """Every layer gains, whatever else the machine does. All else is measured."""
    timed = MixtureTrials.savings

    def savings(trials):
        names, layers = timed(trials)[1], trials.mixer.offers
        return 1.0, {x: dict.fromkeys(layers, 0.2 if x == "int8" else 0.1) for x in names}

    with mock.patch.multiple(MixtureTrials, savings=savings, is_faster=lambda *_: True):
        yield


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, warm_workers):
    """By the command, from a folder as a Mac has saved it."""
    folder = tmp_path_factory.mktemp("tolerance")
    onnx.save(MODEL, folder / "small.onnx")
    (folder / "examples").mkdir()
    (folder / "examples" / "._0.npz").write_text("notes")
    for number, feed in enumerate(feeds(8)):
        np.savez(folder / "examples" / f"{number}.npz", **feed)
    options = "--tolerance 3e-2 --trials 6 -o small.so --work-dir run --inputs examples small.onnx"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["tune", *options.split()]) == 0
    return folder


@pytest.fixture
def resume(tuned, tmp_path):
    folder = shutil.copytree(tuned / "run", tmp_path / "run")

    def run(**options):
        options = {"inputs": feeds(8), "trials": 0, "progress": False} | options
        return tvm_droplet.tune(tuned / "small.onnx", work_dir=folder, **options)

    return run


def test_the_library_keeps_the_tolerance_and_states_its_error(tuned):
    library = tvm_droplet.load(tuned / "small.so")
    accuracy = library.accuracy
    assert (accuracy.tolerance, accuracy.examples, len(accuracy.layers)) == (3e-2, 8, 3)
    assert "float32" not in accuracy.layers.values()
    assert ("int8" in accuracy.layers.values()) == bool(INT8.microkernel_on(CPU))
    assert worst_error(library, feeds(8)) == pytest.approx(accuracy.error, rel=0.05)
    assert 1e-5 < worst_error(library, feeds(16, seed=1)) < 3e-2


def test_bench_profile_and_the_report_show_it(tuned, brief_timings, capsys):
    library, accuracy = str(tuned / "small.so"), tvm_droplet.load(tuned / "small.so").accuracy
    against = "--against", str(tuned / "small.onnx"), "--inputs", str(tuned / "examples" / "1.npz")
    assert main(["bench", library, *against, "--json"]) == 0
    timed = json.loads(capsys.readouterr().out)
    assert timed["accuracy"]["layers"] == accuracy.layers
    assert 1e-5 < timed["error"] <= 1.05 * accuracy.error
    for command in "bench", "profile":
        assert main([command, library]) == 0
        text = capsys.readouterr().out
        assert f"at most {accuracy.error:.1e} on 8 example(s)" in text
        assert all(f" {name} " in text for name in accuracy.layers.values())
    assert main(["report", str(tuned / "run")]) == 0
    page = (tuned / "run" / "report.html").read_text()
    assert "Latency against error" in page and "<code>--tolerance 0.0" in page


def test_a_point_of_the_report_is_exported_without_tuning(tuned, resume, tmp_path):
    offer = next(x for x in offers_in(read_models(tuned / "run")["small"].mixtures) if x.is_best)
    with mock.patch.object(MixtureTrials, "errors_of", side_effect=AssertionError):
        result = resume(tolerance=offer.tolerance)
    assert sum(x != "float32" for x in result.accuracy.layers.values()) == offer.layers.total()
    assert result.trials == 0 and f"the tolerance is {offer.tolerance:g}" in str(result)
    result.export(tmp_path / "other.so")
    assert worst_error(tvm_droplet.load(tmp_path / "other.so"), feeds(8)) < offer.tolerance


def test_a_tighter_tolerance_times_no_layer_again(resume):
    with mock.patch.object(MixtureTrials, "savings", side_effect=AssertionError):
        accuracy = resume(tolerance=2e-3, trials=1).accuracy
    assert set(accuracy.layers.values()) == {"int16"} and accuracy.error < 2e-3


@pytest.mark.parametrize("tolerance", [None, 1e-9])
def test_the_same_directory_gives_float32_again(tolerance, resume, tmp_path, caplog):
    result = resume(tolerance=tolerance)
    result.export(tmp_path / "exact.so")
    library = tvm_droplet.load(tmp_path / "exact.so")
    assert worst_error(library, feeds(2)) < 1e-5 and result.model is None
    assert (library.accuracy is None) == (tolerance is None) and "seeded" not in caplog.text
    assert ("every layer keeps float32: the most exact" in caplog.text) == bool(tolerance)


@pytest.mark.parametrize("change", ["weights", "names"])
def test_what_is_stored_is_not_taken_for_another_models(change, tuned, tmp_path):
    model, folder = copy.deepcopy(MODEL), shutil.copytree(tuned / "run", tmp_path / "run")
    if change == "weights":
        weights = 3 * onnx.numpy_helper.to_array(model.graph.initializer[1])
        model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weights, "v"))
    for number, node in enumerate(model.graph.node if change == "names" else ()):
        node.name = f"renamed {number}"
    result = tvm_droplet.tune(model, tolerance=3e-2, inputs=feeds(8), work_dir=folder, **QUICK)
    before, after = (read_models(x)["small"].mixtures for x in (tuned / "run", folder))
    assert not any(point in before.points for point in after.points)
    assert "float32" not in result.accuracy.layers.values()


def test_without_examples_there_are_no_bytes(resume, caplog):
    accuracy = resume(tolerance=0.5, inputs=None, trials=1).accuracy
    assert set(accuracy.layers.values()) == {"int16"} and accuracy.examples == 0
    assert "only arithmetic whose error is bounded" in caplog.text and "--inputs" in caplog.text


def test_a_label_that_tips_on_a_held_out_example_is_not_exported(tmp_path, caplog):
    """Two columns are a hair apart, which decides the label only where the first input is large."""
    weights = np.random.default_rng(0).normal(0, 0.2, (64, 32)).astype("float32")
    weights[:, 1], weights[0, :2] = weights[:, 0], (2, 2.00001)
    weights[-1, :2] = 3  # so that both have the same scale
    model = parsed(
        "(float[40, 64] x) => (float[] y, int64[] label)"
        "{ y = MatMul(x, w) label = ArgMax<axis = 1>(y) }",
        w=weights,
    )
    examples = [{"x": np.eye(40, 64, 1, "float32") * (n + 1)} for n in range(4)]
    for feed in examples:
        feed["x"][:] = feed["x"][0]
        feed["x"][:, 0] = -5
    examples[1]["x"][:, 0] = 5
    result = tvm_droplet.tune(model, tolerance=0.1, inputs=examples, work_dir=tmp_path, **QUICK)
    assert set(result.accuracy.layers.values()) == {"float32"}
    assert "a more exact one takes its place" in caplog.text


def test_the_export_refuses_inputs_on_which_it_is_too_far_off(resume, tmp_path):
    """Values below 1e-30 are too small to be scaled."""
    result, tiny = resume(tolerance=3e-2), feeds(1)[0]["x"] * np.float32(1e-37)
    with pytest.raises(TuningError, match="output 'y' is off by"):
        result.export(tmp_path / "far.so", inputs={"x": tiny})
    assert not (tmp_path / "far.so").exists()


def test_with_ranges_and_in_a_deployment(tmp_path):
    model = parsed(
        "(float[n, 64] x) => (float[] y) { a = MatMul(x, u) q = Reshape(a, heads)"
        "h = Transpose<perm = [0, 2, 1, 3]>(q) k = Transpose<perm = [0, 2, 3, 1]>(q)"
        "s = MatMul(h, k) p = Softmax(s) y = MatMul(p, h) }",
        u=np.random.default_rng(0).normal(0, 0.05, (64, 48)).astype("float32"),
        heads=[1, -1, 2, 24],
    )
    examples = [feeds(1, rows, rows)[0] for rows in (9, 30, 17, 3, 40)]
    options = {"shapes": {"n": "1..40"}, "typical": {"n": 16}, "work_dir": tmp_path / "run"}
    result = tvm_droplet.tune(model, tolerance=5e-2, inputs=examples, **options, **QUICK)
    assert len(result.accuracy.layers) == 2 and "float32" not in result.accuracy.layers.values()
    library = deployed.load(result.deploy(tmp_path / "net", also_for=["nehalem"])[0])
    assert library.accuracy == result.accuracy
    assert 1e-5 < worst_error(library, [feeds(1, 0, n)[0] for n in (1, 2, 15, 33)], model) < 5e-2


def test_without_a_tolerance_every_example_is_checked(resume, tmp_path):
    result = resume()
    run, seen = result._workload.model.run, []
    object.__setattr__(result._workload.model, "run", lambda x: seen.append(x) or run(x))
    result.export(tmp_path / "exact.so")
    assert [x["x"][0, 0] for x in seen] == [x["x"][0, 0] for x in feeds(8)[1:]]


@pytest.mark.parametrize("text", ["0", "1", "-0.1", "nan", "2%", "1e400", ""])
def test_a_tolerance_is_a_number_between_0_and_1(text, capsys):
    assert main(["tune", "resnet18", f"--tolerance={text}"]) == 2
    assert "between 0 and 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        (MODEL, {"tolerance": "2e-3"}, "between 0 and 1"),
        (MODEL, {"tolerance": True}, "between 0 and 1"),
        (MODEL, {"inputs": []}, "empty list"),
        (MODEL, {"inputs": [np.ones(3)]}, "a list with a ndarray"),
        (MODEL, {"inputs": [*feeds(1), *feeds(1, rows=3)]}, r"in inputs\[1\]: .*3x64"),
        (MODEL, {"inputs": [*feeds(1), {}]}, r"in inputs\[1\]: it lacks 'x'"),
        ("matmul:m=8,k=8,n=8", {"tolerance": 0.1}, "for models"),
        ("matmul:m=8,k=8,n=8", {"inputs": [{}, {}]}, "one set of inputs"),
    ],
)
def test_bad_options(workload, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tvm_droplet.tune(workload, work_dir=tmp_path / "run", **options, **QUICK)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -np.inf], [3.0, 4.0, -np.inf], 0.1),
        ([0.0], [0.0], 0),
        ([1e-9], [0.0], USELESS),
        ([np.nan, 1.0], [1.0, 1.0], USELESS),
        ([1.0, 1.0], [np.nan, 1.0], USELESS),
        ([1000, 1001], [1000, 1000], USELESS),
    ],
)
def test_the_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_a_lone_number_near_zero_is_judged_by_the_size_of_its_kind():
    error = relative_error(np.array([0.11]), np.array([0.01]), np.array([2.0, -2.0]))
    assert error == pytest.approx(0.05)
