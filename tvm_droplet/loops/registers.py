"""The register model: how well a loop nest's innermost tiles keep a CPU's vector units busy."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ..cpu.cpu import LATENCY_CYCLES, LOADS_PER_CYCLE, OPERATIONS_PER_CYCLE, Cpu
from .loop_nest import Loop

_SPILL_CYCLES = 3

MOST_LOOP_STEPS = 64  # in the body of a loop that is left to LLVM
LEAST_LANES = 4  # of a vector that is worth its partial results


def partial_sum_widths(cpu: Cpu) -> list[int]:
    """The powers of two up to as many lanes as hide the latency of any operation."""
    most = OPERATIONS_PER_CYCLE * LATENCY_CYCLES * cpu.lanes()
    return [1 << bit for bit in range(most.bit_length())]


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


class RegisterTile:
    """The tiled loops of one block, by the index of their axis.

    The innermost spatial tiles hold the accumulators, with one of them as the vector, and the
    innermost reduction tiles say how many steps pass before they go back to memory.
    """

    def __init__(
        self, loops: Mapping[int, Loop], vector: int, cpu: Cpu, load_cycles: float = 0.1
    ) -> None:
        self._load_cycles = load_cycles  # what a load adds, even where the sums set the pace
        self.cpu = cpu
        self.vector = vector
        self.spatial = [i for i, loop in loops.items() if not loop.is_reduction]
        self.reductions = [i for i, loop in loops.items() if loop.is_reduction]
        self._loops = loops
        self._lanes = cpu.lanes(loops[vector].nest.element_bits)

    def shapes(self, options: Mapping[int, Sequence[int]]) -> Iterator[dict[int, int]]:
        """Every choice of innermost spatial tiles whose accumulators come near to fitting."""

        def extend(shape: dict[int, int], axes: list[int]) -> Iterator[dict[int, int]]:
            if not axes:
                yield shape
                return
            for size in options[axes[0]]:
                wider = {**shape, axes[0]: size}
                if self.rows(wider) * self.registers(wider, True) <= 1.5 * self.cpu.registers:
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
        spills = max(0, accumulators + held - self.cpu.registers)
        cycles = max(
            accumulators / OPERATIONS_PER_CYCLE + self._load_cycles * loads,
            loads / LOADS_PER_CYCLE,
            LATENCY_CYCLES,
        )
        cycles += (1.5 * self.rows(sizes) * pieces + 8) / depth + _SPILL_CYCLES * spills
        return self.rows(sizes) * width / self._lanes / OPERATIONS_PER_CYCLE / cycles

    def loop_efficiency(self, length: int, rows: int, depth: int) -> float:
        """The same for scalar tiles, if LLVM vectorises the loop of `length` around them.

        It needs the tile unrolled. Unlike TVM it copes with a remainder, and loads every second
        or third element with shuffles.
        """
        loop = self._loops[self.vector]
        if loop.crosses_rows or length < self._lanes or rows * depth > MOST_LOOP_STEPS:
            return 0.0
        cycles = max(rows * (2 if loop.strided_reads else 1), LATENCY_CYCLES) + 2 * rows / depth
        iterations = sum(divmod(length, self._lanes))
        return rows * length / self._lanes / OPERATIONS_PER_CYCLE / cycles / iterations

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
