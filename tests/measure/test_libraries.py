"""Timing a library against ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from tvm_droplet.errors import InputError
from tvm_droplet.frontend.onnx import sessions
from tvm_droplet.measure import libraries
from tvm_droplet.measure.libraries import compare
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import host_target
from tvm_droplet.tuner.export import export


@pytest.fixture(scope="module")
def library_file(residual, tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "model.so"
    export(residual, None, TargetMachine(host_target(threads=1)), path, {})
    return path


def test_both_sides_are_timed_on_the_librarys_threads(
    library_file, residual_model, tmp_path, monkeypatch
):
    onnx.save(residual_model, tmp_path / "model.onnx")
    ours, theirs, run_session = set(), set(), sessions.run_session

    def noting(session, inputs):
        theirs.add(session.get_session_options().intra_op_num_threads)
        return run_session(session, inputs)

    def loading(path):
        ours.add(len(os.listdir("/proc/self/task")))
        library = load(path)
        library(np.zeros((1, 3, 12, 12), "float32"))
        ours.add(len(os.listdir("/proc/self/task")))
        return library

    monkeypatch.setattr(sessions, "run_session", noting)
    monkeypatch.setattr(libraries, "load", loading)
    result = compare(library_file, tmp_path / "model.onnx", duration=0.05)
    assert theirs == {result.threads} == {1} and len(ours) == 1  # it has started no thread
    assert min(result.secs, result.secs_alone, result.onnxruntime_secs_alone) > 0
    assert result.ratio == result.secs / result.onnxruntime_secs


def test_a_library_alone(library_file):
    result = compare(library_file, duration=0.01)
    assert result.secs > 0
    assert result.ratio is None


@pytest.mark.parametrize(
    ("name", "reason"), [("x", "no input 'image'"), ("image", "another model")]
)
def test_another_model_is_refused(name, reason, library_file, make_model, tmp_path):
    other = make_model([node("Relu", [name], ["y"])], {name: [1, 3, 12, 12]})
    onnx.save(other, tmp_path / "other.onnx")
    with pytest.raises(InputError, match=reason):
        compare(library_file, tmp_path / "other.onnx")
