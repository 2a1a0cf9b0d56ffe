"""What a target offers a loop nest."""

from __future__ import annotations

import re

from tvm.target import Target, codegen

from ...schedules.registers import VectorUnit
from .thread_tile import Gpu


def vector_unit_of(target: Target | None) -> VectorUnit | None:
    """`None` for a target that is not a CPU."""
    if target is None or target.kind.name != "llvm":
        return None
    features = set(codegen.llvm_get_cpu_features(target))
    cores = int(target.attrs.get("num-cores", 1))
    if "avx512f" in features:
        return VectorUnit(512, 32, cores)
    if "avx" in features:
        return VectorUnit(256, 16, cores)
    if "sse2" in features:
        return VectorUnit(128, 16, cores)
    if "neon" in features:
        # Without this option of LLVM's, vectors of a fixed length are NEON's even on an SVE core.
        sve = re.search(r"sve-vector-bits-min:\w+=(\d+)", str(target.attrs.get("cl-opt", "")))
        return VectorUnit(max(int(sve[1]), 128) if sve and "sve" in features else 128, 32, cores)
    return VectorUnit(int(target.attrs.get("vector-width", 0)) or 128, 32, cores)


def gpu_of(target: Target | None) -> Gpu | None:
    """`None` for a target without the limits that MetaSchedule needs of a GPU."""
    names = "thread_warp_size", "max_threads_per_block", "max_shared_memory_per_block"
    if target is None or not all(name in target.attrs for name in names):
        return None
    return Gpu(*(int(target.attrs[name]) for name in names))
