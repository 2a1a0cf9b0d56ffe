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
    patch = subprocess.check_output([sys.executable, make_patch.__file__])
    subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
    subprocess.run(["git", "apply", "--whitespace=error"], input=patch, cwd=checkout, check=True)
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
    assert "5 passed" in python(patched, "-m", "pytest", make_patch.TESTS, also=[tmp_path])


def test_it_is_in_tvms_style(patched):
    strategies = patched / "python" / "tvm" / make_patch.STRATEGIES
    files = [*strategies.glob("droplet/**/*.py"), patched / make_patch.TESTS]
    assert len(files) == len(make_patch.SOURCES) + 1
    assert all("Apache Software Foundation" in file.read_text()[:80] for file in files)
    assert not any("tvm_droplet" in file.read_text() for file in files)
    for command in (["check"], ["format", "--check"]):
        python(
            patched,
            "-m",
            "ruff",
            *command,
            *make_patch.TVM_STYLE,
            *files,
            strategies / "search_strategy.py",
        )


def test_this_package_still_works_there(patched):
    script = (
        "import tvm, tvm_droplet; from tvm.s_tir.meta_schedule import SearchStrategy;"
        "from tvm.s_tir.meta_schedule.search_strategy import droplet;"
        "assert type(SearchStrategy.create('droplet')) is tvm_droplet.DropletSearch;"
        f"print(tvm_droplet.tune('{SMALL_MATMUL}', trials=4))"
    )
    assert "verified" in python(patched, "-c", script)
