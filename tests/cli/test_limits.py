"""Inputs at the limits, and messages that name the real cause."""

import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet import InputError, TuningError
from tvm_droplet.cli.entry import main
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.tuner.run import Run

KERNEL = "matmul:m=8,k=8,n=8"
SCRIPT = "from tvm_droplet.zoo.kernels import make_kernel\nk = make_kernel('matmul:m=8,k=8,n=8')\n"


@pytest.fixture
def relu(make_model):
    return make_model([node("Relu", ["x"], ["y"])], {"x": ["a", "b", 16]})


def test_a_huge_input_is_refused_with_its_size(relu, target):
    with pytest.raises(InputError, match=r"needs .* GiB .*x 100000x100000x16: 596.0 GiB"):
        read_workload(relu, target, shapes={"x": [100_000, 100_000, 16]})


@pytest.mark.parametrize("source", ["x", "one"])
def test_a_huge_inner_tensor_is_refused_before_it_is_folded(source, make_model, target):
    nodes = [node("Expand", [source, "size"], ["wide"]), node("ReduceSum", ["wide"], ["y"])]
    constants = {"size": np.array([10**6, 10**6]), "one": (1,)}
    with pytest.raises(InputError, match="wide 1000000x1000000"):
        read_workload(make_model(nodes, {"x": [1]}, constants), target)


def test_an_empty_input_works(make_model, compile_and_compare):
    library = compile_and_compare(make_model([node("Relu", ["x"], ["y"])], {"x": [0, 16]}))
    assert library(np.zeros((0, 16), "float32")).shape == (0, 16)


def test_deep_nesting_is_not_called_truncation(make_model, target, tmp_path):
    model = make_model([node("Neg", ["x"], ["y"])], {"x": [1], "c": ([], "bool")})
    graph = model.graph
    for _ in range(200):
        choice = graph.node.add(op_type="If", input=["c"], output=["z"])
        graph = choice.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.append(helper.make_empty_tensor_value_info("z"))
    (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="nests its subgraphs more than 31 deep"):
        read_workload(tmp_path / "deep.onnx", target)


def test_a_script_sees_none_of_our_arguments(target, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ours := ["tvm-droplet", "tune", "--trials", "0"])
    (tmp_path / "K.PY").write_text(
        SCRIPT + "import argparse\nargparse.ArgumentParser().parse_args()"
    )
    assert read_workload(f"{tmp_path}/K.PY:k", target).name == "k" and sys.argv is ours


def test_a_script_that_exits_is_an_error(target, tmp_path):
    (tmp_path / "k.py").write_text(SCRIPT + "import sys\nsys.exit()")
    with pytest.raises(InputError, match=r"called sys\.exit"):
        read_workload(f"{tmp_path}/k.py:k", target)


@pytest.mark.parametrize("text", ["cpu", "LLVM", "llvm -mcpu=native"])
def test_other_words_for_this_cpu(text, target):
    assert str(resolve_target(text, None)) == str(target)


def test_paths_and_arrays_as_people_give_them(relu, tmp_path, monkeypatch, warm_workers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (compiler := tmp_path / "my tools" / "cc").parent.mkdir()
    compiler.symlink_to(shutil.which("cc"))
    onnx.save(relu, "relu.onnx")
    np.savez("x.npz", x=np.ones((1, 2, 16)))
    options = "--trials=0 --work-dir=~/w -o new/ --inputs x.npz".split()  # noqa: SIM905
    assert main(["tune", "relu.onnx", *options, "--cc", str(compiler)]) == 0
    assert (tmp_path / "home" / "w").is_dir() and (tmp_path / "new" / "relu.so").is_file()


def test_a_work_directory_that_is_deleted_is_said_to_be_gone(tmp_path, monkeypatch, warm_workers):
    note = Run._note_trials

    def note_and_delete(run, trials):
        note(run, trials)
        shutil.rmtree(tmp_path / "run")

    monkeypatch.setattr(Run, "_note_trials", note_and_delete)
    with pytest.raises(TuningError, match="run is gone"):
        tvm_droplet.tune(KERNEL, work_dir=tmp_path / "run", trials=40)


def exporting(folder, before, **options):
    program = f"""
import resource, time, tvm_droplet
from tvm_droplet.cli.entry import main
from tvm_droplet.compiler import export
{before}
raise SystemExit(main(["tune", "{KERNEL}", "--trials", "0", "-o", "out/"]))
"""
    return subprocess.Popen(
        [sys.executable, "-c", program], cwd=folder, stderr=subprocess.PIPE, text=True, **options
    )


def test_a_full_disk_during_export_is_named(tmp_path):
    limit = f"resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))"
    before = "real = export.compile_module\n"
    before += f"export.compile_module = lambda *a: ({limit}, real(*a))[1]"
    process = exporting(tmp_path, before)
    assert "cannot write out/matmul.so: File too large" in process.communicate()[1]
    assert process.returncode == 1 and not list((tmp_path / "out").iterdir())


def test_an_export_that_is_killed_leaves_nothing(tmp_path):
    process = exporting(
        tmp_path, "export.link_library = lambda *_: (open('now', 'w'), time.sleep(99))"
    )
    while not (tmp_path / "now").exists() and process.poll() is None:
        time.sleep(0.05)
    assert list((tmp_path / "out").iterdir())
    process.send_signal(signal.SIGKILL)
    process.communicate()  # until the sweeper, too, has closed stderr
    assert not list((tmp_path / "out").iterdir())
