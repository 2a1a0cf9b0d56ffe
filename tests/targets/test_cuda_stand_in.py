"""Run the tests of CUDA's host side on the real TVM, with `stand_in/` as the driver."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tvm

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(
    not Path(tvm.__file__).with_name("lib").joinpath("libtvm_runtime_cuda.so").exists(),
    reason="needs a TVM that was built with CUDA",
)
def test_the_hosts_side(tmp_path):
    """A process finds its driver as it starts, so they need one of their own."""
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--basetemp={tmp_path}",
        HERE / "test_cuda_host.py",
    ]
    done = subprocess.run(
        [HERE / "stand_in" / "run", *tests],
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout, done.stdout
