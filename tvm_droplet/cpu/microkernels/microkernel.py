"""What every instruction for sums of products has."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import te, tirx

from ..cpu import Cpu
from ..packing import in_strips
from ..tiles import Tile, cycles, fitting_tiles


@dataclass(frozen=True, eq=False)
class Microkernel:
    """The innermost step of a layer: it adds one input times a vector of weights to their sums.

    As it stands, this is the plain multiply-add. A subclass overrides what its instruction does
    otherwise. Its loops must be right on any CPU, since a library is also checked on this one.
    """

    name: str  # work directories store it
    left: str  # the type of the inputs
    right: str  # of the weights, as they are stored
    accumulator: str
    #: The neighbouring steps of a sum that each lane takes at once.
    group: int = 1
    #: By the lanes of a vector, the feature that has the instruction. Empty if every CPU has it.
    features: Mapping[int, str] = field(default_factory=dict)
    #: The registers that it needs beside the sums and the operands.
    spare_registers: int = 0
    #: Whether the type of a kernel's inputs tells it. A kernel names any other microkernel.
    is_implied: bool = False

    def feature(self, lanes: int, features: Collection[str]) -> str | None:
        """The one of these that has the instruction for so many lanes."""
        needed = self.features.get(lanes)
        return needed if needed in features else None

    def runs_on(self, cpu: Cpu) -> bool:
        return not self.features or self.feature(cpu.lanes(), cpu.features) is not None

    def tiles(self, cpu: Cpu, rows: int, columns: int) -> list[Tile]:
        """Those that fit the registers and are nearly the fastest, the best first."""
        vectors = math.ceil(columns / cpu.lanes())
        return fitting_tiles(cpu.registers - self.spare_registers, rows, vectors, self.cycles)

    def cycles(self, tile: Tile, rows: int, vectors: int) -> float:
        """For one step of the sums of so many rows and vectors."""
        return cycles(tile, rows, vectors)

    def holds(self, weights: np.ndarray) -> bool:
        """Whether its type loses nothing of these. Most that it does show that in a few values."""
        if weights.dtype == self.right:
            return True
        with np.errstate(over="ignore"):
            return all(
                np.array_equal(x.astype(self.right), x) for x in (weights.flat[:64], weights)
            )

    def stored(self, weights: np.ndarray) -> np.ndarray:
        """In its type."""
        return weights.astype(self.right, copy=False)

    def restored(self, weights: tirx.Expr) -> tirx.Expr:
        """One of those or a vector of them, in the type of the sums."""
        lanes = weights.ty.dtype.lanes
        return weights.astype(f"{self.accumulator}x{lanes}" if lanes > 1 else self.accumulator)

    def pack(
        self, weights: np.ndarray, lanes: int, planes: int = 0, dtype: str | None = None
    ) -> np.ndarray:
        """From the axes (planes..., steps..., column) to (planes..., strip, steps..., vector).

        Each lane of a vector has a group of steps. The last axis of steps is padded with zeros.
        """
        weights = weights.astype(dtype, copy=False) if dtype else self.stored(weights)
        if self.group == 1:
            return in_strips(weights, lanes, planes)
        padding = [(0, 0)] * (weights.ndim - 2) + [(0, -weights.shape[-2] % self.group), (0, 0)]
        strips = in_strips(np.pad(weights, padding), lanes, planes)
        grouped = strips.reshape(*strips.shape[:-2], -1, self.group, lanes).swapaxes(-1, -2)
        return grouped.reshape(*grouped.shape[:-2], -1)

    def lanes_of(self, packed: te.Tensor) -> int:
        return int(packed.shape[-1]) // self.group

    def term(
        self,
        value: tirx.Expr,
        packed: te.Tensor,
        steps: Sequence[tirx.Expr],
        column: tirx.Expr,
        planes: Sequence[tirx.Expr] = (),
    ) -> tirx.Expr:
        """For a layer's formula: an input times its weight, at the place where `pack` puts that."""
        lanes, (*outer, step) = self.lanes_of(packed), steps
        inside = step, column % lanes
        if self.group > 1:
            inside = step // self.group, column % lanes * self.group + step % self.group
        weight = packed(*planes, column // lanes, *outer, *inside)
        return value.astype(self.accumulator) * self.restored(weight)

    def broadcast(self, value: tirx.Expr, lanes: int) -> tirx.Expr:
        """One group of inputs in every lane."""
        word = tirx.reinterpret(self.accumulator, value) if self.group > 1 else value
        return tirx.Broadcast(word, lanes)

    def widen(self, weights: tirx.Expr, lanes: int) -> tirx.Expr:
        """A vector of packed weights as `accumulate` takes it. All rows of a tile share this."""
        return weights

    def accumulate(
        self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr, features: Collection[str]
    ) -> tirx.Expr:
        """The new sums, on a CPU with these features."""
        return left * right + sums
