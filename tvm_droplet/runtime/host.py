"""This machine's CPU: its instructions, and the cores that the process may run on."""

import contextlib
import os
from collections.abc import Iterable

from tvm_ffi import get_global_func

# Virtual machines often hide these, and compiled arithmetic never uses them.
_SYSTEM_FEATURES = frozenset(
    "aes amx-bf16 amx-int8 amx-tile cldemote clflushopt clwb clzero enqcmd fsgsbase hreset invpcid "  # noqa: SIM905
    "kl lwp movdir64b movdiri mwaitx pclmul pconfig pku prefetchi prfchw ptwrite rdpid rdpru rdrnd "
    "rdseed rtm serialize sgx sha shstk tsxldtrk uintr vaes vpclmulqdq waitpkg wbnoinvd widekl "
    "xsavec xsaveopt xsaves".split()
)


def architecture(triple: str | None = None) -> str:
    """The first part of an LLVM triple, by default this machine's."""
    triple = triple or get_global_func("target.llvm_get_system_triple")()
    return str(triple).split("-")[0].replace("arm64", "aarch64")


def missing_features(wanted: Iterable[str]) -> list[str]:
    """Those instruction sets among ``wanted`` that this CPU is known to lack."""
    host = get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    lacking = {str(name) for name, present in host.items() if not present}
    return sorted(lacking.intersection(wanted) - _SYSTEM_FEATURES)


def allowed_cpus() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(0)
    # TVM's default pool ties the thread that starts it to half the cores. Others keep them all.
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(int(thread))
    return sorted(cpus)
