"""The files of a deployment, as C and Python use them without TVM."""

import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from support import SMALL_MATMUL

import tvm_droplet
from tvm_droplet import InputError, TuningError, load
from tvm_droplet.cli import main
from tvm_droplet.program.weights import StoredWeights
from tvm_droplet.runtime.host import host_features
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.reading import read_workload

TUTORIAL = (Path(__file__).parents[2] / "tutorials" / "5-call-it-from-c.md").read_text()
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 12, 12), "float32")
ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
WHICH_CPU = """#include <stdio.h>
#include "net.h"
int main(void) { net_model *m = net_create(0); puts(m ? net_cpu(m) : net_last_error()); }"""


@pytest.fixture(scope="module")
def tuned(residual_model, tmp_path_factory, warm_workers):
    folder = tmp_path_factory.mktemp("deploying")
    result = tvm_droplet.tune(residual_model, trials=6, work_dir=folder / "run", progress=False)
    result.export(folder / "model.so")
    return folder, result.deploy(folder / "dist" / "net"), load(folder / "model.so")(IMAGE)


def built(source, folder, cc="cc"):
    """With the tutorial's command."""
    (folder / "classify.c").write_text(source)
    flags = shlex.split(re.search(r"^    cc (.*)", TUTORIAL, re.MULTILINE)[1])
    subprocess.run([cc, "-Wall", "-Werror", *flags], cwd=folder, check=True)
    return folder / "classify"


def classify(folder, cc="cc", emulator=()):
    program = built(re.search(r"```c\n(.*?)```", TUTORIAL, re.DOTALL)[1], folder, cc)
    printed = subprocess.check_output([*emulator, program], input=IMAGE.tobytes(), env={})
    best, score = re.fullmatch(rb"class (\d+), score (.*)\n", printed).groups()
    return int(best), pytest.approx(float(score), rel=1e-4)


def test_it_gives_the_very_outputs_of_the_exported_library(tuned):
    _, (library, *_), scores = tuned
    np.testing.assert_array_equal(load(library)(IMAGE), scores)


def test_the_tutorials_program(tuned):
    folder, _, scores = tuned
    assert classify(folder) == (scores.argmax(), scores.max())


def test_it_needs_only_the_systems_libraries_and_exports_only_its_own_names(tuned):
    _, (library, header, wheel), _ = tuned
    dynamic = subprocess.check_output(["readelf", "-dW", "--dyn-syms", library], text=True)
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", dynamic)
    assert all(re.fullmatch("libc|libm|libpthread|libgcc_s|ld-linux.*", name) for name in needed)
    exported = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", dynamic)
    assert {name for name in exported if not name.startswith("net_")} == {"tvm_droplet_metadata"}
    glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", dynamic)))
    assert f"glibc 2.{glibc} " in header.read_text() and f"manylinux_2_{glibc}_" in wheel.name


def test_the_wheel_needs_only_numpy(tuned, tmp_path):
    _, (*_, wheel), scores = tuned
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path, wheel], check=True)
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    program = (
        f"import net, numpy, pickle; image = numpy.float32({IMAGE.tolist()})\n"
        "print(pickle.loads(pickle.dumps(net.load())).run(None, {'image': image})[0].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-S", "-E", "-c", program], cwd=tmp_path)
    assert json.loads(printed) == scores.tolist()


def test_a_machine_with_too_old_a_glibc_is_told(tuned, tmp_path):
    data = tuned[1][0].read_bytes()
    (tmp_path / "new.so").write_bytes(re.sub(rb"GLIBC_2\.\d\d\0", b"GLIBC_9.99\0", data))
    with pytest.raises(InputError, match=r"needs glibc 9\.99 or later, and this machine has glibc"):
        load(tmp_path / "new.so")


def test_the_command_and_a_second_deployment(make_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = 'x"); /* \\ \n??/ é'
    for operator in "Neg", "Abs":
        onnx.save(make_model([node(operator, [name], ["y"])], {name: [3]}), "model.onnx")
        assert main(["tune", "model.onnx", "--trials", "0", "--deploy", "dist/net", "--json"]) == 0
        files = json.loads(capsys.readouterr().out)["deployed"]
    assert sorted(files) == sorted(map(str, Path("dist").iterdir())) and len(files) == 3
    assert load(files[0]).run({name: np.float32([1, -2, 3])})[0].tolist() == [1, 2, 3]
    source = WHICH_CPU.replace("puts(m ?", "puts(m ? net_input(0)->name : 0 ?")
    assert subprocess.check_output([built(source, tmp_path)]).decode() == name + "\n"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--deploy dist/my-net", "a name for C and Python"),
        ("--deploy dist/json", "Python has a use for that name"),
        ("--deploy dist/m", "C has a use for that name"),
        ("--deploy mine", "will not write over mine.h"),
        ("--deploy mine.h/net", "cannot write to mine.h"),
        ("--deploy net --also-for haswel", "unknown CPU 'haswel'"),
        ("--deploy net --also-for ./gone", "not a work directory"),
        ("--deploy net --also-for generic --also-for generic", "generic twice"),
        ("--also-for haswell", "goes with --deploy"),
    ],
)
def test_what_is_refused_before_any_tuning(flags, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.h").write_text("int mine;")
    assert main(["tune", SMALL_MATMUL, *flags.split()]) == 2
    assert reason in capsys.readouterr().err and not Path("tuning_logs").exists()


def test_a_wrong_library_is_not_written(residual, target, tmp_path, monkeypatch):
    address_of = StoredWeights.address_of
    monkeypatch.setattr(StoredWeights, "address_of", lambda *a: address_of(*a) + " * 0")
    with pytest.raises(TuningError, match=r"was not written, for on \S+ small is wrong"):
        deploy(residual, None, TargetMachine(target), tmp_path / "net")
    assert not list(tmp_path.iterdir())


@on_x86
def test_one_file_for_several_cpus(make_model, tmp_path, warm_workers, caplog):
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 512]}, {"w": (512, 512)})
    old, new = (
        tvm_droplet.tune(model, target=f"llvm -mcpu={cpu}", work_dir=tmp_path / cpu, trials=trials)
        for cpu, trials in (("x86-64", 0), ("nehalem", 2))
    )
    library, *_ = old.deploy(tmp_path / "dist/net", also_for=["bdver4", "core2"])
    assert library.stat().st_size < 1.2 * 4 * 512 * 512
    assert ("cannot run the code for bdver4" in caplog.text) != host_features()["xop"]
    assert subprocess.check_output([built(WHICH_CPU, tmp_path)]) in (b"core2\n", b"bdver4\n")
    old.deploy(tmp_path / "dist/net", also_for=[new.work_dir])
    assert subprocess.check_output([tmp_path / "classify"]) == b"nehalem\n"
    with pytest.raises(InputError, match="has no schedule for"):
        new.deploy(tmp_path / "dist/net", also_for=[old.work_dir])


@pytest.mark.skipif(not (shutil.which(ARM_CC) and shutil.which(QEMU)), reason="needs Arm's tools")
@on_x86
def test_arm_under_emulation(residual_model, tuned, tmp_path):
    target = resolve_target("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", 2, remote=True)
    workload, machine = read_workload(residual_model, target), TargetMachine(target, cc=ARM_CC)
    (library, *_), _ = deploy(workload, None, machine, tmp_path / "dist/net", ["a64fx"])
    with pytest.raises(InputError, match="is for aarch64"):
        load(library)
    emulator, scores = [shutil.which(QEMU), "-L", "/usr/aarch64-linux-gnu", "-cpu"], tuned[2]
    assert classify(tmp_path, ARM_CC, [*emulator, "neoverse-n1"]) == (scores.argmax(), scores.max())
    program = built(WHICH_CPU, tmp_path, ARM_CC)
    for cpu, picked in {
        "a64fx": "a64fx",
        "neoverse-n1": "cortex-a76",
        "cortex-a53": "it is for cortex-a76, and this CPU lacks dotprod",
    }.items():
        assert subprocess.check_output([*emulator, cpu, program], text=True) == picked + "\n"
