"""CPUs that are not this one, made up at the boundary to LLVM and Linux."""

import pytest
from tvm.target import codegen

from tvm_droplet import host_target
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.runtime import host
from tvm_droplet.targets.target import (
    required_features,
    resolve_target,
    same_machine,
    target_config,
)

GRAVITON_3 = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1"


def test_an_unknown_cpu_gets_the_features_of_the_machine(target, monkeypatch):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: "generic")
    unknown = host_target()
    assert Cpu.of(unknown).bits == Cpu.of(target).bits
    by_name = {k: v for k, v in target_config(unknown).items() if k != "mattr"}
    assert same_machine(target_config(unknown), by_name)


def test_a_core_with_long_sve_vectors_is_modelled_with_them():
    target = resolve_target(GRAVITON_3, 4, remote=True)
    assert Cpu.of(target).bits == 256 and "sve-256" in required_features(target)
    stored = {k: v for k, v in target_config(target).items() if k not in ("cl-opt", "vector-width")}
    assert same_machine(stored, target_config(target))


@pytest.mark.parametrize(
    ("flags", "sve_bytes", "missing"),
    [
        ("fp asimd", None, ["dotprod", "i8mm", "sve", "sve-256"]),
        ("fp asimd asimddp i8mm sve", "16\n", ["sve-256"]),
        ("fp asimd asimddp i8mm sve", "32\n", []),
    ],
)
def test_what_an_arm_machine_lacks(flags, sve_bytes, missing, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {flags}\n")
    if sve_bytes:
        (tmp_path / "sve").write_text(sve_bytes)
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "_SVE_BYTES", tmp_path / "sve")
    assert host.missing_features(["neon", "dotprod", "i8mm", "sve", "sve-256"]) == missing
