"""The subcommands, their output and their errors."""

import json
from importlib.metadata import version

import numpy as np
import pytest
import tvm
from support import SMALL_MATMUL, run_command

import tvm_droplet
from tvm_droplet.cli import main
from tvm_droplet.cli import tune as tune_command
from tvm_droplet.zoo.kernels import KERNELS

pytestmark = pytest.mark.usefixtures("warm_workers")

SCRIPT = """
from tvm import te
print("a script may print")
def double():
    x = te.placeholder((64, 64), name="x")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: 2 * x[i, j], name="y")])
"""


def test_a_script_in_json_out(tmp_path):
    (tmp_path / "my kernéls.py").write_text(SCRIPT)
    done = run_command(
        "tune", "my kernéls.py:double", "--trials", 2, "--json", "-o", "a b.so", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["work_dir"], summary["library"]) == ("tuning_logs/double", "a b.so")
    assert summary["tasks"][0]["verified"] and summary["tasks"][0]["gflops"] > 0
    x = np.ones((64, 64), "float32")
    np.testing.assert_array_equal(tvm_droplet.load(tmp_path / "a b.so")(x), 2 * x)


def test_tune_refine_and_bench(tmp_path, capsys, monkeypatch, brief_timings):
    monkeypatch.chdir(tmp_path)
    assert main(["tune", SMALL_MATMUL, "--trials", "4", "--work-dir", "run", "-o", "m.so"]) == 0
    assert main(["refine", "run", "--trials", "3", "--time", "1m"]) == 0
    assert main(["bench", "m.so"]) == 0
    out = capsys.readouterr().out
    assert "4 trials" in out and "3 trials" in out and "\nm.so: " in out


def test_list_names_every_kernel(capsys):
    assert main(["list"]) == 0
    out = capsys.readouterr().out
    assert all(f"  {name}:" in out for name in KERNELS) and "resnet18" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("--version list", "either a COMMAND or --version"),
        ("tune matmul --threads 0", "threads must be a whole number of at least 1"),
        ("tune m.onnx --shape x=1 --shape x=2", "gives 'x' twice"),
        ("tuen matmul", "did you mean 'tune'"),
        ("tune matmul --trails 4", "did you mean '--trials'"),
        ("tune matmul --trials -4", "'-4'"),
        ("tune matmul --time nan", "'nan'"),
        ("tune matmul --target lvvm", "did you mean 'llvm'"),
        ("tune matmul -o missing/m.so", "not a writable directory"),
        ("tune matmul -o file", "will not write over file"),
        ("tune matmul --work-dir file/run", "cannot write to the work directory"),
        ("tune matmul --inputs file", "not an .npz file"),
        ("tune matmul:m=0", "size 'm'"),
        ("tune missing.onnx", "missing.onnx"),
        ("tune kernels.py:triple", "does not define 'triple'"),
        ("tune kernels.py", "kernels.py:name"),
        ("refine .", "not a MetaSchedule work directory"),
        ("report nowhere", "not a MetaSchedule work directory"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("text")
    (tmp_path / "kernels.py").write_text("double = 2")
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
    assert not (tmp_path / "tuning_logs").exists()


def test_the_version_names_tvm_and_this_cpu(capsys, target):
    assert main(["--version"]) == 0
    ours, theirs, cpu = capsys.readouterr().out.splitlines()
    assert (ours, theirs) == (f"tvm-droplet {version('tvm_droplet')}", f"TVM {tvm.__version__}")
    assert f"-mcpu={target.attrs['mcpu']}" in cpu and f"{target.attrs['num-cores']} thread" in cpu


def test_the_result_has_the_figures_that_json_prints(tmp_path, capsys, monkeypatch):
    results, real = [], tune_command.tune
    monkeypatch.setattr(
        tune_command, "tune", lambda *a, **k: results.append(real(*a, **k)) or results[0]
    )
    assert main(["tune", SMALL_MATMUL, "--trials", "3", "--work-dir", str(tmp_path), "--json"]) == 0
    printed, (result,) = json.loads(capsys.readouterr().out), results
    (row,), (task,) = printed.pop("tasks"), result.tasks
    assert (printed.pop("library"), printed.pop("deployed")) == (None, [])
    assert printed == {key: getattr(result, key) for key in printed}
    assert row == {key: getattr(task, key) for key in row}
    assert result.trials == task.trials == 3 and result.latency_secs == task.secs > 0


def test_zero_trials_name_an_untuned_task_once(tmp_path):
    (tmp_path / "k.py").write_text(SCRIPT.replace("double", "lonely"))
    done = run_command("tune", "k.py:lonely", "--trials", 0, "--work-dir", "run", cwd=tmp_path)
    lines = [line for line in (done.stdout + done.stderr).splitlines() if "untuned" in line]
    assert done.returncode == 0 and "".join(lines).count("lonely") == 1
