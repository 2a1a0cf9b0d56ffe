"""The instructions of this machine's CPU."""

import ctypes
import functools
from collections.abc import Iterable
from pathlib import Path

from tvm_ffi import get_global_func

from .features import is_unused, needed_features

# By LLVM's names. `program/c/cpu.c` has the same ones.
_LINUX_ARM_FLAGS = {
    **{name: name for name in ("bf16", "cssc", "faminmax", "flagm", "hbc", "i8mm", "lse128")},
    **{name: name for name in ("lut", "mops", "sha3", "sme", "sme2", "sme2p1")},
    **{name: name for name in ("sve", "sve2", "sve2p1")},
    **{f"sme-{types}": f"sme{types}" for types in ("b16b16", "f16f16", "f64f64", "i16i64")},
    **{"complxnum": "fcma", "dotprod": "asimddp", "fp16fml": "asimdfhm", "fptoint": "frint"},
    **{"fullfp16": "asimdhp", "lse": "atomics", "rcpc": "lrcpc", "rdm": "asimdrdm"},
    **{"altnzcv": "flagm2", "jsconv": "jscvt", "lse2": "uscat", "rcpc-immo": "ilrcpc"},
    **{"f32mm": "svef32mm", "f64mm": "svef64mm", "rcpc3": "lrcpc3"},
    **{"sve-b16b16": "sveb16b16", "sve-sha3": "svesha3"},
}
_APX_FEATURES = ("ccmp", "cf", "egpr", "ndd", "nf", "ppx", "push2pop2", "zu")
_APX_STATE = 1 << 19  # in XCR0
_ARCH_PRCTL, _GET_SAVED_STATE = 158, 0x1021  # on x86-64; Linux calls it ARCH_GET_XCOMP_SUPP
_KNOWN_ARCHITECTURES = ("x86_64", "aarch64")
_CPU_INFO, _SVE_BYTES = Path("/proc/cpuinfo"), Path("/proc/sys/abi/sve_default_vector_length")


def architecture(triple: str | None = None) -> str:
    """The first part of an LLVM triple, by default this machine's."""
    triple = triple or get_global_func("target.llvm_get_system_triple")()
    return str(triple).split("-")[0].replace("arm64", "aarch64")


def missing_features(wanted: Iterable[str]) -> list[str]:
    """Those among ``wanted`` that code may use, and that this CPU is not known to have."""
    known = host_features() | {f"sve-{bits}": True for bits in range(128, sve_bits() + 1, 128)}
    # Of another architecture's features we cannot tell the instruction sets from the hints.
    is_trusted = architecture() not in _KNOWN_ARCHITECTURES
    return sorted(name for name in needed_features(wanted) if not known.get(name, is_trusted))


def host_features() -> dict[str, bool]:
    """By LLVM's names. On Arm it reports only a few, and only those that are there."""
    features = dict(_reported_by_llvm())
    if architecture() == "aarch64" and _CPU_INFO.exists():
        flags = set(_CPU_INFO.read_text().split())
        features |= {name: flag in flags for name, flag in _LINUX_ARM_FLAGS.items()}
    # LLVM asks whether the system saves the registers of AVX, but not those of APX.
    if features.get("egpr") and not _saved_state() & _APX_STATE:
        features |= dict.fromkeys(_APX_FEATURES, False)
    if not features.get("avx512f"):  # whose registers AVX10 has
        features |= {name: False for name in features if name.startswith("avx10")}
    return {name: is_there for name, is_there in features.items() if not is_unused(name)}


@functools.cache  # in a virtual machine, each of its many questions to the CPU is a trap
def _reported_by_llvm() -> dict[str, bool]:
    reported = get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {str(name): bool(is_there) for name, is_there in reported.items()}


def _saved_state() -> int:
    """The bits of XCR0. A Linux that is too old to tell is too old for APX, and gives 0."""
    bits = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(_ARCH_PRCTL, _GET_SAVED_STATE, ctypes.byref(bits))
    return bits.value


def sve_bits() -> int:
    """The length of this machine's SVE vectors, or 0."""
    return 8 * int(_SVE_BYTES.read_text()) if _SVE_BYTES.exists() else 0
