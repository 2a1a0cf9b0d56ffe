"""The register model: how well a loop nest's innermost tiles keep a CPU's vector units busy."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm.target import Target, codegen

from .loop_nest import Loop

# What current x86 and Arm cores have in common, to within a factor of two.
_OPERATIONS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_LATENCY_CYCLES = 4
_SPILL_CYCLES = 3

MOST_LOOP_STEPS = 64  # in the body of a loop that is left to LLVM
LEAST_LANES = 4  # of a vector that is worth its partial results


@dataclass(frozen=True)
class VectorUnit:
    bits: int
    registers: int
    cores: int
    # Tiles of these heights do well with 16 registers or more, so extents are padded to have them.
    tile_heights: range = range(3, 7)

    def lanes(self, element_bits: int = 32) -> int:
        return max(1, self.bits // element_bits)

    @property
    def partial_sum_widths(self) -> list[int]:
        """The powers of two up to as many lanes as hide the latency of any operation."""
        most = _OPERATIONS_PER_CYCLE * _LATENCY_CYCLES * self.lanes()
        return [1 << bit for bit in range(most.bit_length())]

    def balance(self, jobs: int) -> float:
        """The share of the cores that is busy when equal jobs are dealt out to them."""
        return jobs / (self.cores * math.ceil(jobs / self.cores))


def vector_unit_of(target: Target | None) -> VectorUnit | None:
    """`None` for a target that is not a CPU."""
    if target is None or target.kind.name != "llvm":
        return None
    features = set(codegen.llvm_get_cpu_features(target))
    cores = int(target.attrs.get("num-cores", 1))
    for feature, bits, registers in ("avx512f", 512, 32), ("avx", 256, 16), ("sse2", 128, 16):
        if feature in features:
            return VectorUnit(bits, registers, cores)
    if "neon" in features:
        # Without this option of LLVM's, vectors of a fixed length are NEON's even on an SVE core.
        sve = re.search(r"sve-vector-bits-min:\w+=(\d+)", str(target.attrs.get("cl-opt", "")))
        return VectorUnit(max(int(sve[1]), 128) if sve and "sve" in features else 128, 32, cores)
    return VectorUnit(int(target.attrs.get("vector-width", 0)) or 128, 32, cores)


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


class RegisterTile:
    """The tiled loops of one block, by the index of their axis.

    The innermost spatial tiles hold the accumulators, with one of them as the vector, and the
    innermost reduction tiles say how many steps pass before they go back to memory.
    """

    def __init__(
        self, loops: Mapping[int, Loop], vector: int, unit: VectorUnit, load_cycles: float = 0.1
    ) -> None:
        self._load_cycles = load_cycles  # what a load adds, even where the sums set the pace
        self.unit = unit
        self.vector = vector
        self.spatial = [i for i, loop in loops.items() if not loop.is_reduction]
        self.reductions = [i for i, loop in loops.items() if loop.is_reduction]
        self._loops = loops
        self._lanes = unit.lanes(loops[vector].nest.element_bits)

    def shapes(self, options: Mapping[int, Sequence[int]]) -> Iterator[dict[int, int]]:
        """Every choice of innermost spatial tiles whose accumulators come near to fitting."""

        def extend(shape: dict[int, int], axes: list[int]) -> Iterator[dict[int, int]]:
            if not axes:
                yield shape
                return
            for size in options[axes[0]]:
                wider = {**shape, axes[0]: size}
                if self.rows(wider) * self.registers(wider, True) <= 1.5 * self.unit.registers:
                    yield from extend(wider, axes[1:])

        return extend({}, self.spatial)

    def rows(self, sizes: Mapping[int, int]) -> int:
        return math.prod(sizes.get(i, 1) for i in self.spatial if i != self.vector)

    def registers(self, sizes: Mapping[int, int], whole: bool) -> int:
        """How many one row takes."""
        full, rest = divmod(sizes.get(self.vector, 1), self._lanes)
        return full + (min(rest, 1) if whole else rest.bit_count())

    def needs_unrolling(self, width: int) -> bool:
        """Whether a loop would take whole vectors of this width apart. See `vector_split`."""
        return width > self._lanes and not is_power_of_two(width)

    def steps_in_registers(self, tiles: Mapping[int, Sequence[int]]) -> int:
        """The outer reduction loops count too, where no spatial loop runs inside them."""
        first = 0 if all(tiles[i][-2] == 1 for i in self.spatial) else -1
        return math.prod(math.prod(tiles[i][first:]) for i in self.reductions)

    def efficiency(self, sizes: Mapping[int, int], depth: int, whole: bool) -> float:
        """The expected share of the peak, for these innermost sizes and `depth` reduction steps."""
        width, loop = sizes[self.vector], self._loops[self.vector]
        per_row, pieces = self.registers(sizes, whole), self.registers(sizes, False)
        accumulators = self.rows(sizes) * per_row
        loads = 0
        for operand in range(loop.nest.operands):
            rows = self.rows({i: sizes[i] for i in self.spatial if operand in self._loops[i].reads})
            vector_loads = width if operand in loop.strided_reads else pieces
            loads += rows * vector_loads if operand in loop.reads else rows
        # One row of an operand stays in registers while the other is broadcast past it.
        held = per_row + 1 + (width % self._lanes > 0)
        spills = max(0, accumulators + held - self.unit.registers)
        cycles = max(
            accumulators / _OPERATIONS_PER_CYCLE + self._load_cycles * loads,
            loads / _LOADS_PER_CYCLE,
            _LATENCY_CYCLES,
        )
        cycles += (1.5 * self.rows(sizes) * pieces + 8) / depth + _SPILL_CYCLES * spills
        return self.rows(sizes) * width / self._lanes / _OPERATIONS_PER_CYCLE / cycles

    def loop_efficiency(self, length: int, rows: int, depth: int) -> float:
        """The same for scalar tiles, if LLVM vectorises the loop of `length` around them.

        It needs the tile unrolled. Unlike TVM it copes with a remainder, and loads every second
        or third element with shuffles.
        """
        loop = self._loops[self.vector]
        if loop.crosses_rows or length < self._lanes or rows * depth > MOST_LOOP_STEPS:
            return 0.0
        cycles = max(rows * (2 if loop.strided_reads else 1), _LATENCY_CYCLES) + 2 * rows / depth
        iterations = sum(divmod(length, self._lanes))
        return rows * length / self._lanes / _OPERATIONS_PER_CYCLE / cycles / iterations

    def unrolled_steps(self, tiles: Mapping[int, Sequence[int]], limit: int) -> int:
        """How many vector statements TVM writes out, going outwards until it would pass `limit`."""
        nest = [tiles[i][-2] for i in self.reductions] + [tiles[i][-2] for i in self.spatial]
        nest += [tiles[i][-1] for i in self.reductions]
        nest += [tiles[i][-1] for i in self.spatial if i != self.vector]
        steps = 1
        for extent in reversed(nest):
            if steps * extent > limit:
                break
            steps *= extent
        return steps
