"""A rough model of how well a loop nest's innermost tiles keep the vector units busy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

# What current x86 and Arm cores have in common, to within a factor of two.
_OPERATIONS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_LATENCY_CYCLES = 4


@dataclass(frozen=True)
class VectorUnit:
    bits: int
    registers: int
    cores: int

    def balance(self, jobs: int) -> float:
        """The share of the cores that is busy when equal jobs are dealt out to them."""
        return jobs / (self.cores * math.ceil(jobs / self.cores))


@dataclass(frozen=True)
class LoopRole:
    block: str
    is_reduction: bool
    element_bits: int
    operands: int  # how many tensors the block reads
    reads: frozenset[int]  # those that this loop indexes
    strided_reads: frozenset[int]  # those among them where its steps are not adjacent in memory


class RegisterTile:
    """The tiled loops of one block, by the index of their axis.

    The innermost spatial tiles hold the accumulators, with the last one as the vector, and the
    innermost reduction tiles say how many steps pass before they go back to memory.
    """

    def __init__(self, roles: Mapping[int, LoopRole], extents: Mapping[int, int], unit: VectorUnit):
        self.unit = unit
        self.spatial = [i for i, role in roles.items() if not role.is_reduction]
        self.reductions = [i for i, role in roles.items() if role.is_reduction]
        self._roles = roles
        self._vector = ([i for i in self.spatial if extents[i] > 1] or self.spatial)[-1]
        self._lanes = max(1, unit.bits // roles[self._vector].element_bits)

    def shapes(self, options: Mapping[int, Sequence[int]]) -> Iterator[dict[int, int]]:
        """Every choice of innermost spatial tiles whose accumulators come near to fitting."""

        def extend(shape: dict[int, int], axes: list[int]) -> Iterator[dict[int, int]]:
            if not axes:
                yield shape
                return
            for size in options[axes[0]]:
                wider = {**shape, axes[0]: size}
                if self.accumulators(wider) <= 1.5 * self.unit.registers:
                    yield from extend(wider, axes[1:])

        return extend({}, self.spatial)

    def accumulators(self, sizes: Mapping[int, int]) -> int:
        return self.rows(sizes) * math.ceil(sizes.get(self._vector, 1) / self._lanes)

    def rows(self, sizes: Mapping[int, int]) -> int:
        return math.prod(sizes.get(i, 1) for i in self.spatial if i != self._vector)

    def efficiency(self, sizes: Mapping[int, int], depth: int) -> float:
        """The expected share of the peak, for these innermost sizes and `depth` reduction steps."""
        width, accumulators = sizes[self._vector], self.accumulators(sizes)
        vector_role = self._roles[self._vector]
        pieces = width // self._lanes + (width % self._lanes).bit_count()
        loads = []
        for operand in range(vector_role.operands):
            rows = self.rows({i: sizes[i] for i in self.spatial if operand in self._roles[i].reads})
            per_row = width if operand in vector_role.strided_reads else pieces
            loads.append(rows * per_row if operand in vector_role.reads else rows)
        # One operand stays in registers while the others stream past it.
        held = min(loads) + 1 if len(loads) > 1 else 1
        spills = max(0, accumulators + min(held, 4) - self.unit.registers)
        cycles = max(
            accumulators / _OPERATIONS_PER_CYCLE + 0.1 * sum(loads),
            (sum(loads) + 3 * spills) / _LOADS_PER_CYCLE,
            _LATENCY_CYCLES,
        )
        cycles += (1.5 * self.rows(sizes) * pieces + 8) / depth + 0.25 * spills
        return self.rows(sizes) * width / self._lanes / _OPERATIONS_PER_CYCLE / cycles
