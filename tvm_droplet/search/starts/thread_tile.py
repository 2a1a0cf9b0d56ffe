"""A rough model of how well a block's tiles use a GPU's warps, registers and shared memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm.target import Target

from ...loops.loop_nest import Loop

STRUCTURE = "SSSRRSRS"  # spatial: block, virtual thread, thread, and two serial levels
BLOCK, VIRTUAL, THREAD = 0, 1, 2

_MOST_VIRTUAL_THREADS = 8  # VerifyGPUCode's own limit
# What current GPUs have in common, to within a factor of two or three.
_MULTIPROCESSORS = 100
_BUSY_WARPS = 8  # on each, to hide latencies
_ACCUMULATORS = 96  # for each thread, before registers spill
_REGISTERS = 1 << 16  # for each block
_SHARED_LOAD, _GLOBAL_LOAD, _BARRIER = 1.5, 10.0, 40.0  # in multiply-adds

Tiles = Mapping[int, Sequence[int]] | Sequence[Sequence[int]]  # by axis


@dataclass(frozen=True)
class Gpu:
    warp: int
    max_threads: int
    shared_bytes: int


def gpu_of(target: Target | None) -> Gpu | None:
    """`None` for a target without the limits that MetaSchedule needs of a GPU."""
    names = "thread_warp_size", "max_threads_per_block", "max_shared_memory_per_block"
    if target is None or not all(name in target.attrs for name in names):
        return None
    return Gpu(*(int(target.attrs[name]) for name in names))


class ThreadTile:
    """The tiled loops of one block, by the index of their axis."""

    def __init__(self, loops: Mapping[int, Loop], gpu: Gpu) -> None:
        self.gpu = gpu
        self.spatial = [i for i, loop in loops.items() if not loop.is_reduction]
        self.reductions = [i for i, loop in loops.items() if loop.is_reduction]
        self._loops = loops
        self._nest = loops[self.spatial[0]].nest

    def count(self, tiles: Tiles, level: int) -> int:
        return math.prod(tiles[i][level] for i in self.spatial)

    def accumulators(self, tiles: Tiles) -> int:
        return math.prod(_per_thread(tiles[i]) for i in self.spatial)

    def is_launchable(self, tiles: Tiles) -> bool:
        """The limits on threads, as MetaSchedule applies them."""
        outputs = math.prod(math.prod(tiles[i]) for i in self.spatial)
        fewest = self.gpu.warp if outputs > 2 * self.gpu.warp else 1
        return (
            fewest <= self.count(tiles, THREAD) <= self.gpu.max_threads
            and self.count(tiles, VIRTUAL) <= _MOST_VIRTUAL_THREADS
        )

    def shared_bytes(self, tiles: Tiles) -> int:
        """Too many for a convolution, whose windows overlap."""
        return self._staged(tiles) * self._nest.element_bits // 8

    def efficiency(self, tiles: Tiles) -> float:
        """The expected share of the peak."""
        threads, accumulators = self.count(tiles, THREAD), self.accumulators(tiles)
        warps, blocks = math.ceil(threads / self.gpu.warp), self.count(tiles, BLOCK)
        depth = math.prod(math.prod(tiles[i][1:]) for i in self.reductions)
        loads = sum(
            math.prod(_per_thread(tiles[i]) for i in self.spatial if self._reads(i, operand))
            for operand in range(self._nest.operands)
        )
        fetches = math.ceil(self._staged(tiles) / threads)
        cycles = accumulators + _SHARED_LOAD * loads + (_GLOBAL_LOAD * fetches + _BARRIER) / depth
        occupancy = min(blocks / _MULTIPROCESSORS, 1) * math.sqrt(
            min(max(blocks / _MULTIPROCESSORS, 1) * warps / _BUSY_WARPS, 1)
        )
        room = min(_ACCUMULATORS, _REGISTERS / threads / 2)
        spills = max(accumulators / room, 1) * max(
            self.shared_bytes(tiles) / self.gpu.shared_bytes, 1
        )
        return accumulators / cycles * threads / (warps * self.gpu.warp) * occupancy / spills**2

    def _staged(self, tiles: Tiles) -> int:
        """The elements that a block copies to shared memory in one step."""
        return sum(
            math.prod(math.prod(tiles[i][1:]) for i in self._loops if self._reads(i, operand))
            for operand in range(self._nest.operands)
        )

    def _reads(self, axis: int, operand: int) -> bool:
        return operand in self._loops[axis].reads


def _per_thread(factors: Sequence[int]) -> int:
    return factors[VIRTUAL] * math.prod(factors[THREAD + 1 :])
