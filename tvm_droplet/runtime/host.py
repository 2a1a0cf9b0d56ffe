"""The instructions of this machine's CPU."""

from collections.abc import Iterable
from pathlib import Path

from tvm_ffi import get_global_func

# Virtual machines often hide these, and compiled arithmetic never uses them.
_SYSTEM_FEATURES = frozenset(
    "aes amx-bf16 amx-int8 amx-tile cldemote clflushopt clwb clzero enqcmd fsgsbase hreset invpcid "  # noqa: SIM905
    "kl lwp movdir64b movdiri mwaitx pclmul pconfig pku prefetchi prfchw ptwrite rdpid rdpru rdrnd "
    "rdseed rtm serialize sgx sha shstk tsxldtrk uintr vaes vpclmulqdq waitpkg wbnoinvd widekl "
    "xsavec xsaveopt xsaves".split()
)
_LINUX_ARM_FLAGS = {
    **{name: name for name in ("bf16", "i8mm", "sha3", "sme", "sme2", "sve", "sve2")},
    **{"complxnum": "fcma", "dotprod": "asimddp", "fp16fml": "asimdfhm", "fptoint": "frint"},
    **{"fullfp16": "asimdhp", "lse": "atomics", "rcpc": "lrcpc", "rdm": "asimdrdm"},
}
_CPU_INFO, _SVE_BYTES = Path("/proc/cpuinfo"), Path("/proc/sys/abi/sve_default_vector_length")


def architecture(triple: str | None = None) -> str:
    """The first part of an LLVM triple, by default this machine's."""
    triple = triple or get_global_func("target.llvm_get_system_triple")()
    return str(triple).split("-")[0].replace("arm64", "aarch64")


def missing_features(wanted: Iterable[str]) -> list[str]:
    """Those instruction sets among ``wanted`` that this CPU is known to lack."""
    lacking = {name for name, is_there in host_features().items() if not is_there}
    lacking |= {f"sve-{bits}" for bits in range(sve_bits() + 128, 2049, 128)}
    return sorted(lacking.intersection(wanted))


def host_features() -> dict[str, bool]:
    """By LLVM's names. On Arm it reports only a few, and only those that are there."""
    reported = get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    features = {str(name): bool(is_there) for name, is_there in reported.items()}
    if architecture() == "aarch64" and _CPU_INFO.exists():
        flags = set(_CPU_INFO.read_text().split())
        features |= {name: flag in flags for name, flag in _LINUX_ARM_FLAGS.items()}
    return {name: is_there for name, is_there in features.items() if name not in _SYSTEM_FEATURES}


def sve_bits() -> int:
    """The length of this machine's SVE vectors, or 0."""
    return 8 * int(_SVE_BYTES.read_text()) if _SVE_BYTES.exists() else 0
