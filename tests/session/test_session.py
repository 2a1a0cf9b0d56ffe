"""`InferenceSession` as programs use ONNX Runtime's, and its cache."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
from model_fixtures import parsed
from session_fixtures import normal, perceptron

import tvm_droplet
from tvm_droplet.cache.folder import SESSIONS, entries_in
from tvm_droplet.cli import main
from tvm_droplet.errors import InputError
from tvm_droplet.session import compiling, keeper

X = {"x": normal(3, 16)}


@pytest.fixture
def path(tmp_path):
    onnx.save(perceptron(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def assert_right(session, feeds=X, seed=0):
    (result,) = session.run(None, feeds)
    expected = np.tanh(np.asarray(feeds["x"], "float32") @ normal(16, 96, seed=seed))
    np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


def used(path, **options):
    assert_right(session := tvm_droplet.InferenceSession(path, **options))
    return session


def test_it_describes_the_model_as_onnx_runtime_does_and_from_the_cache_without_it(compiler, path):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"language": "en"})
    onnx.save(model, path)

    def described(session):
        sides = [(x.name, x.shape, x.type) for x in (*session.get_inputs(), *session.get_outputs())]
        about = session.get_modelmeta().custom_metadata_map, session._model_path
        return sides, about, session.get_providers(), session.get_provider_options()

    cpu = ["CPUExecutionProvider"]
    expected = described(onnxruntime.InferenceSession(path, providers=cpu))
    assert described(used(path, providers=cpu)) == expected
    again = used(path, providers=cpu)
    assert described(again) == expected and again._source._session is None
    assert len(compiler.requests) == 1 and "all of it is compiled" in again.report()
    binding = again.io_binding()
    binding.bind_cpu_input("x", X["x"]), binding.bind_output("y")
    again.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu(), again.run(["y"], X), atol=1e-5)


def test_a_wrong_call_raises_onnx_runtimes_own_error_and_compiles_nothing(compiler, path):
    theirs, ours = onnxruntime.InferenceSession(path), tvm_droplet.InferenceSession(path)
    feeds = [{}, {"x": normal(3, 5)}, {"x": X["x"].astype("float64")}, X | {"z": X["x"]}]
    for compiled in 0, 1:
        for arguments in [(["z"], X), *((None, x) for x in feeds)]:
            with pytest.raises(Exception) as expected:
                theirs.run(*arguments)
            with pytest.raises(expected.type) as raised:
                ours.run(*arguments)
            assert str(raised.value) == str(expected.value)
        assert len(compiler.requests) == compiled
        assert_right(ours, {"x": X["x"].tolist()})
    assert_right(ours, {"x": np.asfortranarray(X["x"])})
    with pytest.raises(Exception, match="NO_SUCHFILE"):
        tvm_droplet.InferenceSession(path.with_name("none.onnx"))


def test_an_input_with_a_default_may_still_be_given(compiler):
    text = "(float[3, 16] x, float[16, 96] w) => (float[3, 96] y) { h = MatMul(x, w)  y = Tanh(h) }"
    session = used(parsed(text, w=normal(16, 96)).SerializeToString())
    assert "all of it is compiled" in session.report()
    assert_right(session, X | {"w": normal(16, 96, seed=1)}, seed=1)


def test_ranges_grow_and_keep_the_users_sizes(compiler, path):
    session = used(path, shapes={"rows": "2..6"})
    assert "rows=2..6\n" in session.report()
    for rows in 6, 7, 1, 100, 0, 0:
        assert_right(session, {"x": normal(rows, 16)})
    assert len(compiler.requests) == 3
    assert_right(used(path, shapes={"rows": "2..6"}), {"x": normal(100, 16)})
    assert len(compiler.requests) == 3


def test_after_too_many_plans_onnx_runtime_gets_the_other_sizes(compiler, path):
    with patch.object(keeper, "MOST_PLANS", 1):
        assert_right(session := used(path), {"x": normal(900, 16)})
        assert len(compiler.requests) == 1 and "compiles no more" in session.report()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"row": 3}}, "did you mean 'rows'"),
        ({"shapes": {"x": (3, 5)}}, "contradicts"),
        ({"tolerance": 2}, "between 0 and 1"),
        ({"time_limit": -1}, "positive"),
        ({"inputs": [1]}, "dict of arrays"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message, compiler, path):
    with pytest.raises(InputError, match=message):
        tvm_droplet.InferenceSession(path, **options)


def test_the_options_give_the_threads_or_leave_all_to_onnx_runtime(compiler, path, tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with patch.object(onnxruntime, "InferenceSession", tvm_droplet.InferenceSession):
        assert_right(onnxruntime.InferenceSession(path, options))
    assert [x.settings.threads for x in compiler.requests] == [1]
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    assert "optimised model" in used(path, sess_options=options).report()
    assert (tmp_path / "optimised.onnx").exists() and len(compiler.requests) == 1


def test_onnx_runtime_answers_while_it_compiles_in_the_background(compiler, path):
    may_end = threading.Event()
    compiler.ours = lambda _: may_end.wait(60) and 0.5
    session = used(path, background=True)
    assert_right(session, {"x": normal(500, 16)})
    assert not session.wait(0) and "it is compiling" in session.report()
    may_end.set()
    assert session.wait(60) and "all of it is compiled" in session.report()
    assert_right(session)
    assert len(compiler.requests) == 1


def test_other_weights_in_another_file_are_another_model(compiler, path):
    for seed in 0, 1, 0:
        path.with_name("weights").unlink(missing_ok=True)
        onnx.save(perceptron(seed=seed), path, save_as_external_data=True, location="weights")
        assert_right(tvm_droplet.InferenceSession(path), seed=seed)
    assert len(compiler.requests) == 2


def test_a_session_keeps_its_model_when_the_file_is_replaced(compiler, path):
    session = tvm_droplet.InferenceSession(path)
    path.unlink()
    onnx.save(perceptron(seed=1), path)
    assert_right(session)
    assert_right(session, {"x": normal(0, 16)})
    other = tvm_droplet.InferenceSession(path)
    onnx.save(perceptron(seed=2), path)  # in place
    assert_right(other, seed=1)
    assert "has changed" in other.report()


def test_a_session_outlives_the_folder_with_its_weights(compiler):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(perceptron(), path := Path(folder, "model.onnx"), save_as_external_data=True)
        session = used(path)
    assert_right(session, {"x": normal(500, 16)})
    assert len(compiler.requests) == 2


@pytest.mark.parametrize("how", ["add_initializer", "add_external_initializers"])
def test_weights_that_the_options_replace_are_used(how, compiler, path):
    onnx.save(perceptron(), path, save_as_external_data=True)
    options = onnxruntime.SessionOptions()
    assert "all of it is compiled" in used(path, sess_options=options).report()
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(normal(16, 96, seed=1))
    getattr(options, how)(*(("w", weights) if how == "add_initializer" else (["w"], [weights])))
    assert_right(session := tvm_droplet.InferenceSession(path, options), seed=1)
    assert "replace some of its weights" in session.report()


def test_a_damaged_entry_is_built_again(compiler, path, own_cache):
    used(path)
    for place in range(4):  # two facts about the model's file, the plan, and the library
        entry = sorted(entries_in(own_cache / SESSIONS), key=os.path.getsize)[place]
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
        assert "all of it is compiled" in used(path).report()
    assert len(compiler.requests) == 3
    assert main(["cache", "--clear"]) == 0 and not entries_in(own_cache / SESSIONS)


def test_a_cache_that_others_can_write_is_not_used(compiler, path, own_cache, caplog, monkeypatch):
    used(path)
    assert all(not x.stat().st_mode & 0o077 for x in own_cache.glob(f"{SESSIONS}/*"))
    (own_cache / SESSIONS).chmod(0o777)
    assert "all of it is compiled" in used(path).report()
    assert len(compiler.requests) == 2 and "nothing is cached" in caplog.text


def test_a_compiler_that_crashes_costs_only_speed(own_cache, path, caplog):
    with patch.object(compiling, "_SOURCE", "import os; os.abort()"):
        session = used(path)
    assert "ended by signal 6" in session.report() and "ended by signal 6" in caplog.text
    assert not list(own_cache.glob(f"{SESSIONS}/draft-*"))


PROGRAM = """
import sys, numpy as np, tvm_droplet
session = tvm_droplet.InferenceSession(sys.argv[1])
print(session.run(None, {"x": np.ones((512, 1024), "float32")})[0].mean())
print(*(name for name in ("tvm", "onnx", "onnxruntime") if name in sys.modules), session.report())
"""


def test_workers_that_start_together_compile_once_and_a_later_one_imports_nothing(own_cache, path):
    steps = " ".join(f"t{n + 1} = {op}(t{n}, x)" for n, op in enumerate(["Mul", "Add"] * 20))
    text = f"(float[512, 1024] x) => (float[512, 1024] t40) {{ t0 = Neg(x) {steps} }}"
    onnx.save(parsed(text), path)  # one fused pass is several times as fast as forty

    def start():
        command = [sys.executable, "-c", PROGRAM, path]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    together = [process.communicate() for process in [start(), start(), start()]]
    assert sum(notices.count("is compiling") for _, notices in together) == 1
    assert all(x.startswith("19.0\nonnx") and "tvm " not in x for x, _ in together), together
    printed, notices = start().communicate()
    assert printed.startswith("19.0\nmodel.onnx: all of it is compiled") and not notices


def test_an_exported_model_loads_without_tvm_whose_later_import_gets_our_names():
    (library, *_) = sorted(Path(__file__).parents[1].glob("fixtures/libraries-8/*.so"))
    program = """
import sys, tvm_droplet
tvm_droplet.load(sys.argv[1])
assert "tvm" not in sys.modules
from tvm.s_tir import meta_schedule as ms
assert isinstance(ms.SearchStrategy.create("droplet"), tvm_droplet.DropletSearch)
"""
    subprocess.run([sys.executable, "-c", program, library], check=True)
