"""What the compiler and the search know of a CPU."""

import functools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tvm.target import Target, codegen

from ..targets.target import cpu_name, features

# What current x86 and Arm cores have in common, to within a factor of two.
OPERATIONS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
LATENCY_CYCLES = 4
LINE_BYTES = 64  # of a cache

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
#: A feature, and the bits and the number of its vector registers, the widest first.
_X86_VECTORS = ("avx512f", 512, 32), ("avx", 256, 16), ("sse2", 128, 16)


class Caches(NamedTuple):
    """The bytes of one core's data caches. The defaults are small, so that a guess is safe."""

    first: int = 32 << 10
    second: int = 512 << 10

    @property
    def usable_first(self) -> int:
        """What a loop can count on keeping there, beside its stack and what streams through."""
        return self.first * 3 // 4

    @property
    def usable_second(self) -> int:
        """It also holds code, and pages fall unevenly into its sets."""
        return self.second // 2


class Habits(NamedTuple):
    """What suits a core's products, and no register tells. Measurements correct these guesses."""

    #: Whether it pays to fetch the next weights while these are multiplied.
    prefetches: bool = True
    #: Whether weights that are read once are best fetched past the caches.
    streams: bool = False
    #: The steps of a sum that are written out.
    unroll: int = 2
    #: The caches that blocks are sized for, over the usual ones. Those that a CPU reports are no
    #: guide, since they also hold what its own prefetchers bring, and another thread's data.
    room: float = 1.0


@dataclass(frozen=True)
class Cpu:
    bits: int  # of a vector
    registers: int  # for vectors
    cores: int
    features: frozenset[str] = frozenset()  # in LLVM's names
    caches: Caches = Caches()  # noqa: RUF009 (a tuple cannot change)
    launch_cycles: int = 4000  # to start a parallel loop on the other cores, and to wait for them
    habits: Habits = Habits()  # noqa: RUF009

    @staticmethod
    def of(target: Target | None) -> "Cpu | None":
        """`None` for a target that is not a CPU. Only this machine's caches can be read."""
        if target is None or target.kind.name != "llvm":
            return None
        own, cores = frozenset(features(target)), int(target.attrs.get("num-cores", 1))
        is_this_one = cpu_name(target) == codegen.llvm_get_system_cpu()
        caches = read_caches() if is_this_one else Caches()
        return Cpu(*_vectors(target, own), cores, own, caches)

    def lanes(self, element_bits: int = 32) -> int:
        return max(1, self.bits // element_bits)

    def with_lanes(self, lanes: int) -> "Cpu":
        """For weights that are packed for another CPU, whose code is being checked on this one."""
        return replace(self, bits=32 * lanes)

    def balance(self, jobs: int) -> float:
        """The share of the cores that is busy when equal jobs are dealt out to them."""
        return jobs / (self.cores * math.ceil(jobs / self.cores))

    def is_worth_threads(self, steps: int, cycles_for_a_vector: float) -> bool:
        """Whether a loop of so many scalar `steps` takes longer than waking the other cores."""
        return steps / self.lanes() * cycles_for_a_vector >= self.launch_cycles


#: For questions whose answers hardly depend on the CPU.
ANY_CPU = Cpu(bits=128, registers=16, cores=1)


@functools.cache
def read_caches(folder: Path = _CACHES) -> Caches:
    """As Linux describes them. Some virtual machines hide a level, which then has its default."""
    sizes = {}
    for size in folder.glob("index*/size"):
        level, kind = ((size.parent / name).read_text().strip() for name in ("level", "type"))
        if kind != "Instruction":
            sizes[int(level)] = int(size.read_text().strip().removesuffix("K")) << 10
    return Caches(*(sizes.get(level) or usual for level, usual in enumerate(Caches(), start=1)))


def _vectors(target: Target, own: frozenset[str]) -> tuple[int, int]:
    for feature, bits, registers in _X86_VECTORS:
        if feature in own:
            return bits, registers
    if "neon" in own:
        # Without this option of LLVM's, vectors of a fixed length are NEON's even on an SVE core.
        sve = re.search(r"sve-vector-bits-min:\w+=(\d+)", str(target.attrs.get("cl-opt", "")))
        return max(int(sve[1]), 128) if sve and "sve" in own else 128, 32
    return int(target.attrs.get("vector-width", 0)) or 128, 32
