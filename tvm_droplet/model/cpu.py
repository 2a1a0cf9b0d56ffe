"""What a target's CPU needs, what this one has, and the threads that run a library."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import tvm
from tvm.target import Target, codegen

from tvm_droplet.machine import allowed_cpus

_Result = TypeVar("_Result")
_SHARE_ALL_CORES = -3  # TVM's affinity mode kSpecifyThreadShareAllCore
# Virtual machines often hide these, and compiled arithmetic never uses them.
_SYSTEM_FEATURES = frozenset(
    "aes amx-bf16 amx-int8 amx-tile cldemote clflushopt clwb clzero enqcmd fsgsbase hreset invpcid "  # noqa: SIM905
    "kl lwp movdir64b movdiri mwaitx pclmul pconfig pku prefetchi prfchw ptwrite rdpid rdpru rdrnd "
    "rdseed rtm serialize sgx sha shstk tsxldtrk uintr vaes vpclmulqdq waitpkg wbnoinvd widekl "
    "xsavec xsaveopt xsaves".split()
)
_this_thread = threading.local()


def architecture(target: Target | None = None) -> str:
    """The first part of the target's triple, or of this machine's."""
    triple = target.attrs.get("mtriple") if target is not None else None
    return str(triple or codegen.llvm_get_system_triple()).split("-")[0].replace("arm64", "aarch64")


def features(target: Target) -> list[str]:
    return sorted(map(str, codegen.llvm_get_cpu_features(target)))


def missing_features(wanted: Iterable[str]) -> list[str]:
    """Those instruction sets among ``wanted`` that this CPU is known to lack."""
    host = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    lacking = {str(name) for name, present in host.items() if not present}
    return sorted(lacking.intersection(wanted) - _SYSTEM_FEATURES)


def runs_here(target: Target) -> bool:
    return (
        target.kind.name == "llvm"
        and architecture(target) == architecture()
        and not missing_features(features(target))
    )


def vector_bits(target: Target) -> int:
    available = features(target)
    return 512 if "avx512f" in available else 256 if "avx" in available else 128


def thread_count(target: Target) -> int:
    return int(target.attrs.get("num-cores", 0)) or len(_usable_cores())


def usable_threads(wanted: int) -> int:
    return min(wanted, len(_usable_cores()))


def call_on_threads(threads: int, work: Callable[[], _Result]) -> _Result:
    """Call ``work`` with TVM's pool at ``threads``; left alone, TVM takes half the cores."""
    if _resize_pool(threads):
        return work()

    def resize_and_work() -> _Result:
        _resize_pool(threads)
        return work()

    # A pool belongs to a thread and cannot grow, and other code has started this one too small.
    return _spare_thread(os.getpid()).submit(resize_and_work).result()


def _resize_pool(threads: int) -> bool:
    # Asking for the size starts the pool, so the first call must configure it unasked.
    if getattr(_this_thread, "configured", False) and tvm.runtime.num_threads() == threads:
        return True
    cores = _usable_cores()
    threads = min(threads, len(cores))
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_SHARE_ALL_CORES, threads, [str(core) for core in cores])
    _this_thread.configured = True
    return bool(tvm.runtime.num_threads() == threads)


@cache
def _spare_thread(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"tvm_droplet-{process_id}")


@cache
def _usable_cores() -> tuple[int, ...]:
    return tuple(allowed_cpus())
