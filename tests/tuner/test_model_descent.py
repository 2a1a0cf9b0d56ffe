"""The descent on a whole model: its steps, what it stores, and when it stops."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.layers import winograd
from tvm_droplet.measure import profiling, turns
from tvm_droplet.report.page import write_report
from tvm_droplet.runtime.host import architecture
from tvm_droplet.scheduler import plateau
from tvm_droplet.tuner import model_descent, model_run
from tvm_droplet.tuner.model_build import Built
from tvm_droplet.tuner.model_descent import ModelDescent
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.directory import SET_ASIDE, open_directory
from tvm_droplet.workdir.models import FILE_NAME, ModelRecord, read_models
from tvm_droplet.workdir.profile import Limits

pytestmark = pytest.mark.usefixtures("warm_workers")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "models-1"


@pytest.fixture(scope="module")
def model(make_model):
    nodes = [
        node("Conv", ["x", "w"], ["a"], name="<b>conv", pads=[1] * 4),
        node("Tanh", ["a"], ["b"], name="tanh"),
        node("Softmax", ["b"], ["y"], name="softmax", axis=1),
    ]
    weights = np.random.default_rng(0).normal(0, 1e-3, (96, 96, 3, 3)).astype("float32")
    return make_model(nodes, {"x": [1, 96, 24, 24]}, {"w": weights})


@pytest.fixture
def timid_rule(monkeypatch):
    """It leaves a convolution direct that has four times as many products as Winograd's."""
    monkeypatch.setattr(winograd, "_LEAST_GAIN", 1e3)
    monkeypatch.setattr(winograd, "_HOPELESS", 1e6)


@pytest.fixture
def counting_clock(monkeypatch):
    """A kernel's time is its arithmetic, so that Winograd's wins on any machine."""

    def turn(clock):
        secs = np.array([1e-6 + 1e-11 * kernel["flop"] for kernel in clock.kernels])
        return secs.sum(), secs

    monkeypatch.setattr(profiling.ModelClock, "turn", turn)
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def tune(model, folder, **options):
    return tvm_droplet.tune(model, work_dir=folder, progress=False, **options)


def first_step(model, target, folder):
    with open_directory(folder, target) as directory:
        record = directory.models.setdefault("small", ModelRecord())
        built = Built.of(read_workload(model, target).model, None, target)
        descent = ModelDescent(built, target, directory, record)
        assert descent.has_steps_left
        descent.step()
    return read_models(folder)["small"]


def test_a_step_is_taken_stored_and_resumed(
    model, timid_rule, counting_clock, target, tmp_path, assert_agrees
):
    record = first_step(model, target, tmp_path)
    assert list(record.chosen.values()) == ["Winograd 4x4"]
    assert [step.move.endswith("direct to Winograd 4x4") for step in record.steps] == [True]
    assert 3 < record.steps[0].gain < 4, "the other kernels gain nothing"
    result = tune(model, tmp_path, trials=0)
    assert [task.name for task in result.tasks] == ["winograd_fast_tanh_1"]
    result.export(tmp_path / "model.so")
    assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, result._workload)


def test_a_faster_step_that_fails_the_check_is_not_taken(
    model, timid_rule, counting_clock, target, tmp_path, monkeypatch
):
    pack = winograd.transformed_weights
    monkeypatch.setattr(winograd, "transformed_weights", lambda *x: 1.5 * pack(*x))
    record = first_step(model, target, tmp_path)
    assert not record.chosen and list(record.tried.values()) == [["direct", "Winograd 4x4"]]


def test_stored_choices_that_no_longer_pass_are_dropped(
    model, timid_rule, target, tmp_path, caplog, monkeypatch
):
    with open_directory(tmp_path, target) as directory:
        (site,) = (
            key for key in read_workload(model, target).model.sites if key.decision == "algorithm"
        )
        directory.models["small"] = ModelRecord({site: "Winograd 4x4"})
        directory.store_models()
    pack = winograd.transformed_weights
    monkeypatch.setattr(winograd, "transformed_weights", lambda *x: 1.5 * pack(*x))
    assert tune(model, tmp_path, trials=0).tasks[0].name.startswith("conv2d")
    assert "stored choices are dropped" in caplog.text


def test_the_summary_the_report_and_the_profile_are_of_whole_calls(
    model, tmp_path, capsys, brief_timings, monkeypatch
):
    result = tune(model, tmp_path, trials=6)
    assert any("softmax" in task.name for task in result.tasks), "it takes more than 1%"
    assert min(result.model.secs, result.model.untuned_secs, result.model.onnxruntime_secs) > 0
    assert repr(result).splitlines()[1].startswith("  latency") and "ONNX Runtime" in repr(result)
    page = write_report(tmp_path).read_text()
    assert "Inside a call" in page and "&lt;b&gt;conv, tanh" in page
    result.export(library := tmp_path / "model.so")
    assert main(["profile", str(library), "--json"]) == 0
    profile = json.loads(capsys.readouterr().out)
    (conv,) = (kernel for kernel in profile["kernels"] if "winograd" in kernel["name"])
    assert conv["nodes"] == ["<b>conv", "tanh"] and conv["flop"] == 2 * 36 * 36 * 96 * 96
    assert min(profile["limits"].values()) > 0, "they are timed on the spot"
    assert sum(kernel["secs"] for kernel in profile["kernels"]) <= profile["secs"]

    # With these limits a convolution waits for its arithmetic, and a softmax for its data.
    limits = Limits(flops=2.5e11, weight_bandwidth=1e12, cache_bandwidth=1e10)
    monkeypatch.setattr(profiling, "limits_for", lambda *_: limits)
    assert main(["profile", str(library), "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    bounds = {x["name"]: (x["limited_by"], x["limit_secs"]) for x in kernels}
    (softmax,) = (name for name in bounds if "softmax" in name)
    assert bounds[conv["name"]] == ("arithmetic", pytest.approx(2 * 36 * 36 * 96 * 96 / 2.5e11))
    assert bounds[softmax] == ("bandwidth", pytest.approx(2 * 4 * 96 * 24 * 24 / 1e10))


def test_it_stops_when_time_does_not_help_unless_told_to_go_on(model, tmp_path, monkeypatch):
    monkeypatch.setattr(plateau, "_LEAST_SECS", 0.1)
    monkeypatch.setattr(plateau, "_LEAST_GAIN", 1.0)
    monkeypatch.setattr(model_descent, "_NEGLIGIBLE", 1.0)
    monkeypatch.setattr(model_run, "_PATIENCE", 1)
    result = tune(model, tmp_path, time_limit=600)
    assert result.settled and "--keep-going" in repr(result)
    assert not tune(model, tmp_path, time_limit=5, keep_going=True).settled


def test_only_a_model_of_this_release_has_a_profile(capsys):
    assert main(["profile", str(FIXTURE.with_name("libraries-1") / "model.so")]) == 2
    assert "cannot be profiled" in capsys.readouterr().err


def test_a_damaged_file_is_set_aside_and_a_newer_one_refused(target, tmp_path):
    (tmp_path / FILE_NAME).write_text('{"format_version": 1, "mod')
    with open_directory(tmp_path, target) as directory:
        assert directory.models == {} and '"mod' in (tmp_path / SET_ASIDE).read_text()
    (tmp_path / FILE_NAME).write_text('{"format_version": 4}')
    with pytest.raises(tvm_droplet.InputError, match="format version 4"):
        tune("matmul:m=4,n=4,k=4", tmp_path)


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
def test_a_directory_that_chose_an_algorithm_which_is_gone_still_opens(tmp_path, caplog):
    """Its matmul took Strassen's. The records stay, and seed the direct form."""
    from fixtures.make_model_directory import OPTIONS, make_model

    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    assert "strassen_relu_1" in write_report(folder).read_text()
    stored = (folder / "database_tuning_record.json").read_text()
    result = tune(make_model(), folder, trials=0, **OPTIONS)
    assert [(t.name, t.secs is not None) for t in result.tasks] == [("matmul_relu_1", True)]
    assert "have seeded 1 new kernel" in caplog.text and "dropped" not in caplog.text
    assert (folder / "database_tuning_record.json").read_text().startswith(stored)
    result.export(tmp_path / "model.so")
    x = np.ones((96, 96), "float32")
    x[4, 7] = np.nan
    assert np.isnan(tvm_droplet.load(tmp_path / "model.so")(x)).any(axis=1).nonzero()[0] == [4]
