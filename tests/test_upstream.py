"""The patch for apache/tvm, applied to a copy of the installed TVM."""

import os
import shutil
import subprocess
import sys

import make_patch
import pytest
from support import SMALL_MATMUL

LARGE = ("lib", "lib64", "3rdparty", "web", "src", "include")


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    checkout, installed = tmp_path_factory.mktemp("tvm"), make_patch.installed_tvm()
    package = checkout / "python" / "tvm"
    shutil.copytree(installed, package, ignore=lambda folder, _: LARGE * (folder == str(installed)))
    for name in LARGE:
        (package / name).symlink_to(installed / name)
    (checkout / "patch").write_bytes(subprocess.check_output([sys.executable, make_patch.__file__]))
    subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
    subprocess.run(["git", "apply", "--whitespace=error", "patch"], cwd=checkout, check=True)
    return checkout


def python(checkout, *arguments, also=()):
    path = os.pathsep.join(map(str, [checkout / "python", *also]))
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=checkout,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_its_tests_pass_without_this_package(patched, tmp_path):
    (tmp_path / "tvm_droplet.py").write_text("raise ImportError('not installed')")
    # TVM imports every tensor intrinsic in each process: most of the time, and none is used here.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['tvm.s_tir.tensor_intrin'] = sys"
    )
    arguments = "-m", "pytest", "--tb=short", make_patch.TESTS
    assert "3 passed" in python(patched, *arguments, also=[tmp_path])


def test_it_is_small_and_in_tvms_style(patched):
    rows = subprocess.check_output(["git", "apply", "--numstat", "patch"], cwd=patched, text=True)
    added = {path: int(count) for count, _, path in map(str.split, rows.splitlines())}
    assert sum(added.values()) <= 800
    for path in make_patch.MODULE, make_patch.TESTS:
        text = (patched / path).read_text()
        assert "Apache Software Foundation" in text[:80] and "tvm_droplet" not in text
    for command in (["check"], ["format", "--check"]):
        python(patched, "-m", "ruff", *command, *make_patch.TVM_STYLE, *added)


def test_modules_that_define_the_same_name_are_not_joined(tmp_path):
    for name in "first", "second":
        (tmp_path / f"{name}.py").write_text("import math\n\n_LIMIT = math.inf\n")
    with pytest.raises(SystemExit, match="_LIMIT"):
        make_patch.joined(tmp_path)


def test_this_package_still_works_there(patched):
    script = (
        "import tvm, tvm_droplet; from tvm.s_tir.meta_schedule import SearchStrategy;"
        "from tvm.s_tir.meta_schedule.search_strategy import DropletSearch;"
        "assert type(SearchStrategy.create('droplet')) is tvm_droplet.DropletSearch;"
        f"print(tvm_droplet.tune('{SMALL_MATMUL}', trials=4))"
    )
    assert "verified" in python(patched, "-c", script)
