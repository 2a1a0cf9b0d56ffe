"""Every feature of a CPU is checked, or is harmless, or leads to a refusal."""

import ctypes
import platform
import re
import subprocess

import pytest
from tvm.target import Target, codegen
from tvm_ffi import libinfo

from tvm_droplet import InputError
from tvm_droplet.program.linking import RUNTIME
from tvm_droplet.runtime import host
from tvm_droplet.runtime.features import needed_features
from tvm_droplet.targets.target import features, require_runnable, same_machine

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="makes up x86 CPUs")
X86_PART, ARM_PART = (RUNTIME / "cpu.c").read_text().split("#elif")
ENTRY = re.compile(r'\{"(.*?)"')
IN_C = {"x86_64": set(ENTRY.findall(X86_PART)), "aarch64": set(ENTRY.findall(ARM_PART))}
# A CPU that claims everything, under a system that saves only some registers.
BOASTING = """#include "cpu.c"
int has(const char *name, uint64_t state) {
  uint64_t words[WORDS];
  memset(words, 0xff, sizeof words);
  words[SAVED_STATE] = state;
  return has_feature(words, name);
}"""
SSE, AVX, AVX512, APX = 0x3, 0x7, 0xE7, 1 << 19


@pytest.mark.parametrize("architecture", IN_C)
def test_all_that_any_named_cpu_needs_is_checked_in_c_and_in_python(architecture):
    config = {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu"}
    cpus = map(str, codegen.llvm_get_cpu_archlist(Target(config)))
    needed = {x for cpu in cpus for x in needed_features(features(Target(config | {"mcpu": cpu})))}
    in_python = host.host_features() if architecture == "x86_64" else host._LINUX_ARM_FLAGS
    assert len(needed) > 30
    assert needed <= set(needed_features(in_python)) <= IN_C[architecture]
    assert set(needed_features(IN_C[architecture])) == IN_C[architecture]


def test_the_runtime_wants_the_registers_saved_and_trusts_no_unknown_name(tmp_path):
    (tmp_path / "boasting.c").write_text(BOASTING)
    includes = [f"-I{path}" for path in [RUNTIME, *libinfo.include_paths()]]
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", *includes, "boasting.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
    runtime = ctypes.CDLL(tmp_path / "a.out")

    def usable(state):
        names = [*IN_C["x86_64"], "avx11"]
        return {name for name in names if runtime.has(name.encode(), ctypes.c_uint64(state))}

    assert usable(AVX512 | APX) == IN_C["x86_64"]
    assert usable(AVX512 | APX) - usable(AVX512) == set(host._APX_FEATURES)
    wide = {name for name in IN_C["x86_64"] if re.search("512|avx10", name)}
    assert usable(AVX512) - usable(AVX) == wide == usable(AVX512) - usable(AVX512 - (1 << 5))
    assert usable(AVX) - usable(SSE) >= {"avx", "avx2", "fma", "f16c"} and "sse4.2" in usable(SSE)


@pytest.mark.parametrize(("state", "missing"), [(AVX512, ["egpr", "ndd"]), (AVX512 | APX, [])])
def test_python_wants_the_registers_of_apx_saved(state, missing, monkeypatch):
    reported = {"egpr": True, "ndd": True, "avx512f": True, "avx10.1": True}
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "_reported_by_llvm", lambda: reported)
    monkeypatch.setattr(host, "_saved_state", lambda: state)
    assert host.missing_features(reported) == missing
    reported["avx512f"] = False
    assert host.missing_features(["avx10.1"]) == ["avx10.1"]


def test_linux_tells_which_registers_it_saves():
    if not (state := host._saved_state()):
        pytest.skip("needs Linux 5.16")
    assert (state & AVX512 == AVX512) == host.host_features()["avx512f"] and state & SSE == SSE


def test_a_feature_that_we_do_not_know_is_refused_and_a_hint_is_not():
    assert host.missing_features(["avx11", "amx-tile", "prefer-128-bit", "sse2"]) == ["avx11"]
    with pytest.raises(InputError, match="lacks x32"):
        require_runnable(Target({"kind": "llvm", "mcpu": "x86-64", "mattr": ["+x32"]}))


def test_records_hold_whichever_unused_instructions_a_machine_hides():
    cpu = {"kind": "llvm", "mcpu": "graniterapids"}
    assert same_machine(cpu, cpu | {"mattr": ["-amx-fp16"]})
    assert not same_machine(cpu, cpu | {"mattr": ["-amx-fp16", "-avx512fp16"]})
