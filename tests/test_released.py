"""What programs and files from a release rely on. Add to these tests, and take nothing out."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import tvm.relax
from fixtures.make_narrowed_model import EXAMPLES, WEIGHTS

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.runtime.host import architecture

LIBRARIES_1 = Path(__file__).parent / "fixtures" / "libraries-1"
X = np.arange(16, dtype="float32").reshape(2, 8)
on_x86 = pytest.mark.skipif(architecture() != "x86_64", reason="the fixtures are x86-64 code")


@pytest.fixture
def model_file(tmp_path, monkeypatch, warm_workers):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "gram (float[2, n] x) => (float[2, 2] y) { t = Transpose(x) y = MatMul(x, t) }"
    )
    onnx.save(model, "gram.onnx")
    return "gram.onnx"


def test_the_names():
    parts = {"AdaptiveRunner", "DropletSearch", "DynaTune", "WarmBuilder"}
    rest = {"InputError", "TuningError", "host_target", "load", "refine", "tune"}
    assert set(tvm_droplet.__all__) == parts | rest | {"InferenceSession"}
    assert issubclass(tvm_droplet.InputError, ValueError)
    assert issubclass(tvm_droplet.TuningError, RuntimeError)


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("DropletSearch", {"explore_trials": 8, "descent_trials": 8, "pvalue": 0.1}),
        ("DropletSearch", {"explore_fraction": 0.5, "explorer": "evolutionary"}),
        ("DynaTune", {"time_limit": 5, "selection": "ucb", "slot_secs": 1, "patience": 8}),
        ("DynaTune", {"selection": "epsilon-greedy", "seed": 1}),
        ("DynaTune", {"selection": "softmax"}),
        ("WarmBuilder", {"max_workers": 1, "timeout_sec": 5, "memory_limit": 2**31, "cc": "cc"}),
        ("AdaptiveRunner", {"threads": 1, "timeout_sec": 5, "memory_limit": 2**31}),
        ("AdaptiveRunner", {"inputs": {"x": X}, "rpc": None}),
    ],
)
def test_the_options_of_the_parts(part, options):
    make = getattr(tvm_droplet, part)
    assert isinstance(make(**options), make)
    with pytest.raises(TypeError, match="misspelt"):  # so none of them was merely swallowed
        make(**options, misspelt=1)


def test_a_program_that_names_every_argument(model_file):
    common = {"time_limit": 60, "seed": 1, "threads": 1, "rpc": None, "cc": "cc", "progress": False}
    tuned = tvm_droplet.tune(
        workload=model_file,
        target=tvm_droplet.host_target(threads=1),
        work_dir="run",
        trials=2,
        trials_per_task=2,
        shapes={"x": (2, 8)},
        inputs={"x": X},
        keep_going=True,
        **common,
    )
    assert (tuned.workload, tuned.work_dir, tuned.target["kind"]) == ("gram", "run", "llvm")
    assert (tuned.trials, tuned.failed_trials, tuned.interrupted) == (2, 0, False)
    assert tuned.wall_secs > tuned.latency_secs == tuned.tasks[0].calls * tuned.tasks[0].secs
    assert len(tuned.database) >= 2 and tuned.plot().axes
    assert len(tvm_droplet.refine(work_dir="run", trials=0, **common).database) >= 2
    tuned.export(path="gram.so", inputs={"x": X}, cc="cc")
    np.testing.assert_allclose(tvm_droplet.load(path="gram.so").run(inputs={"x": X})[0], X @ X.T)
    library, _, _ = tuned.deploy(path="dist/gram", also_for=["generic"], cc="cc")
    with tvm_droplet.load(path=library, threads=1) as model:
        y = np.empty(model.get_outputs()[0].shape, "float32")
        model.run(output_names=["y"], input_feed={"x": X}, run_options=None, out={"y": y})
    np.testing.assert_allclose(y, X @ X.T)


@pytest.fixture
def printed(capsys, brief_timings):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_script_that_names_every_local_flag(model_file, printed):
    np.savez("x.npz", x=X)
    common = "--time 1m --threads 1 --seed 1 --cc cc"
    tuned = printed(
        f"tune {model_file} --trials 2 --work-dir run --output gram.so --shape x=2x8 "
        f"--inputs x.npz --keep-going --target llvm --deploy dist/gram --also-for generic {common}"
    )
    for summary in (tuned, printed(f"refine run --trials 0 {common}")):
        assert summary.keys() >= {
            *("workload", "work_dir", "target", "library", "interrupted", "wall_secs"),
            *("trials", "failed_trials", "latency_secs", "tasks", "gain_over_untuned", "deployed"),
            *("model", "settled"),
        }
        assert summary["tasks"][0].keys() >= {
            *("name", "calls", "trials", "tuning_secs", "secs", "gflops", "speedup"),
            *("descent_gain", "verified", "gain_over_untuned"),
        }
    assert printed(f"bench gram.so --against {model_file}").keys() >= {
        *("threads", "secs", "secs_alone", "ratio"),
        *("onnxruntime_secs", "onnxruntime_secs_alone"),
        *("openvino_secs", "openvino_secs_alone", "openvino_ratio"),
    }
    assert tuned["model"].keys() >= {
        "secs",
        "untuned_secs",
        "onnxruntime_secs",
        "steps",
        "descent_gain",
    }
    profile = printed("profile gram.so")
    assert profile.keys() >= {"secs", "threads", "limits", "kernels"}
    assert profile["kernels"][0].keys() >= {
        *("name", "calls", "secs", "nodes", "flop", "weight_bytes", "other_bytes"),
        *("limited_by", "limit_secs"),
    }


def test_a_script_and_a_program_with_ranges_and_a_cut(model_file, printed):
    tuned = printed(f"tune {model_file} --trials 1 --shape n=1..8 --typical n=4 -o gram.so")
    assert tuned["model"]["sizes"] == {"n": 4}
    held = printed("bench gram.so --shape n=3")
    assert held["sizes"] == {"n": 3} and "by_size" in held
    profile = printed("profile gram.so")
    assert profile["sizes"] == {"n": 4}
    assert profile["by_size"][0].keys() >= {"dimension", "sizes", "secs", "kernel_secs"}
    options = {"shapes": {"n": range(1, 9)}, "typical": {"n": [4]}, "outputs": ["t"]}
    tvm_droplet.tune(model_file, trials=0, work_dir="cut", **options).export("cut.so")
    np.testing.assert_array_equal(tvm_droplet.load("cut.so")(X[:, :3]), X[:, :3].T)
    rest = tvm_droplet.tune(model_file, trials=0, shapes={"n": 8}, start_at=["t"], work_dir="rest")
    rest.export("rest.so")
    assert tvm_droplet.load("rest.so").run({"x": X, "t": -X.T})[0].tolist() == (-X @ X.T).tolist()


@on_x86
def test_a_model_of_library_format_1_runs():
    model, rows = tvm_droplet.load(LIBRARIES_1 / "model.so"), np.array([2, 0, 1, 2])
    product, picked = model.run({"x": X, "rows": rows})
    np.testing.assert_array_equal(picked, [[5, -6], [1, -2], [3, -4], [5, -6]])
    np.testing.assert_array_equal(product, picked @ X)
    with pytest.raises(tvm_droplet.InputError, match="rows"):
        model(rows + 1, X)


@on_x86
def test_a_kernel_of_library_format_2_updates_in_place():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-2") / "update.so")
    np.testing.assert_array_equal(library(X[0], X[1]), 2 * X[0] + X[1])


@on_x86
def test_a_deployment_of_library_format_3_runs():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-3") / "libaffine.so")
    assert library(np.float32([[1, 0], [1, -1]])).tolist() == [[2, 2], [-1, -3]]


@on_x86
def test_kernels_of_library_format_1_run():
    library, a, b = tvm_droplet.load(LIBRARIES_1 / "kernels.so"), X[:, :4], np.vstack([X, -X])
    assert sorted(library) == ["tall", "wide"]
    np.testing.assert_array_equal(library["wide"](a, b), a @ b)
    np.testing.assert_array_equal(library["tall"](b.T, a.T), b.T @ a.T)


@on_x86
def test_a_model_of_library_format_4_runs_here_and_in_stock_tvm():
    path, x = LIBRARIES_1.with_name("libraries-4") / "model.so", np.resize(X - 3, (96, 96))
    np.testing.assert_array_equal(tvm_droplet.load(path)(x), x[:, ::-1].clip(0))
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
    np.testing.assert_array_equal(
        machine["main"](tvm.runtime.tensor(x)).numpy(), x[:, ::-1].clip(0)
    )


@on_x86
def test_a_model_of_library_format_5_takes_its_ranges():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-5") / "model.so")
    x = np.float32([[1, 0], [1, -1]])
    assert library(x[:0], x[:1]).tolist() == [[1, 2]]
    assert library(x, x).tolist() == [[1, 0], [1, -1], [1, 2], [-2, -2]]
    with pytest.raises(tvm_droplet.InputError, match=r"'past' is 1 .* in steps of 2"):
        library(x[:1], x)


@on_x86
def test_a_model_of_library_format_7_states_its_error_and_keeps_it():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-7") / "model.so")
    accuracy, x = library.accuracy, EXAMPLES[2]["x"]
    assert (accuracy.tolerance, accuracy.examples, accuracy.layers) == (
        1e-2,
        4,
        {"product": "int16"},
    )
    error = np.linalg.norm(library(x) - x @ WEIGHTS) / np.linalg.norm(x @ WEIGHTS)
    assert 1e-5 < error < 1.05 * accuracy.error


@on_x86
def test_a_model_of_library_format_8_has_a_state():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-8") / "model.so")
    state, ones = library.new_state(), np.ones((1, 5, 2), "float32")
    assert library.run({"x": ones}, state=state)[0][0, :, 0].tolist() == [1, 2, 3, 4, 5]
    state.truncate(3)
    assert library.run(["y"], {"x": ones}, state=state.copy(), last_only=True)[0].tolist() == [
        [[8, 8]]
    ]
    assert (state.length, state.context) == (3, 8)
    state.reset()


@on_x86
def test_a_model_of_library_format_6_takes_both_branches():
    library = tvm_droplet.load(LIBRARIES_1.with_name("libraries-6") / "model.so")
    assert library(X[0, :2], np.array(True)).tolist() == [0, 1, 0, 1]
    assert library(X[0, :2], np.array(False)).tolist() == [0, -1]
