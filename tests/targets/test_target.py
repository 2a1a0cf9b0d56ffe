"""Targets as people type them, and this machine's cores."""

import contextlib
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvm_droplet import InputError, host_target
from tvm_droplet.runtime import cores as machine
from tvm_droplet.targets.target import resolve_target, target_config


@given(st.text() | st.text("llvm -=mcpu'\"{}:,2", max_size=20).map("llvm ".__add__))
def test_a_target_is_read_or_refused_with_our_own_error(text):
    with contextlib.suppress(InputError):
        assert resolve_target(text, None).kind.name


@pytest.mark.parametrize(
    "text",
    [
        "llvm -mcpu=haswell -num-cores 3",
        "llvm --mcpu haswell -num-cores=3",
        '{"kind": "llvm", "mcpu": "haswell", "num-cores": 3}',
    ],
)
def test_targets(text, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    config = target_config(resolve_target(text, None))
    assert (config["kind"], config["mcpu"], config["num-cores"]) == ("llvm", "haswell", 3)


def test_a_tag_is_a_target():
    assert target_config(resolve_target("nvidia/nvidia-a100", None))["arch"] == "sm_80"


@pytest.mark.parametrize(
    ("text", "nearest"),
    [("lvvm", "llvm"), ("llvm -mcpu=haswel", "haswell"), ("llvm -num-core 2", "num-cores")],
)
def test_a_misspelt_target_gets_the_nearest_name(text, nearest):
    with pytest.raises(InputError, match=f"did you mean '{nearest}'"):
        resolve_target(text, None)


def test_threads_come_from_the_argument_then_the_variable_then_the_machine(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    assert host_target().attrs["num-cores"] == machine.usable_cores()
    monkeypatch.setenv("TVM_NUM_THREADS", "5")
    assert [host_target(threads=n).attrs["num-cores"] for n in (None, 7)] == [5, 7]


def test_the_affinity_mask_counts():
    code = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
        "import tvm_droplet; print(tvm_droplet.host_target().attrs['num-cores'])"
    )
    environment = {**os.environ, "TVM_NUM_THREADS": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1\n"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_limit_counts(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(16)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cores(tmp_path) == cores
