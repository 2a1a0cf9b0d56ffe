"""Signed bytes of activations times the levels of quantised weights, which are never negative.

That is the other way round than in a quantised model. Levels of 4 bits are also so small that x86's
``pmaddubsw`` cannot saturate, and a whole run of its results fits 16 bits.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from tvm import tirx

from ..cpu import Cpu
from ..tiles import Tile
from .integer_dot import IntegerDot
from .pairs import PAIRS
from .sdot import SDOT
from .vnni import VNNI

LONGEST_RUN = 32  # terms: 16 of them, each up to 15 x 127, meet in one sum of 16 bits
#: By the lanes of a vector, the feature that has ``pmaddubsw``, and LLVM's name for it.
_IN_HALVES = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddubs.w.512"),
}
_MOST_REGISTERS = 18
_LOWER_HALVES = 0x0F0F0F0F


@dataclass(frozen=True, eq=False)
class Levels(IntegerDot):
    bits: int = 4

    def runs_on(self, cpu: Cpu) -> bool:
        if self.bits == 8:
            return VNNI.runs_on(cpu)
        return VNNI.runs_on(cpu) or SDOT.runs_on(cpu) or _has_halves(cpu.lanes(), cpu.features)

    def tiles(self, cpu: Cpu, rows: int, columns: int) -> list[Tile]:
        """Where there are registers enough, half of them are for the totals of all runs."""
        few = replace(cpu, registers=min(cpu.registers, _MOST_REGISTERS))
        return super().tiles(few, rows, columns)

    def unpack(self, words: tirx.Expr, half: tirx.Expr) -> tirx.Expr:
        """The lower or the upper halves of their bytes."""
        lanes = words.ty.dtype.lanes
        if self.bits == 4:
            shift, mask = (4 * half).astype("int32"), tirx.const(_LOWER_HALVES, "int32")
            words = (words >> tirx.Broadcast(shift, lanes)) & tirx.Broadcast(mask, lanes)
        return tirx.reinterpret(f"uint8x{lanes * self.group}", words)

    def sums_in_words(self, lanes: int, features: Collection[str]) -> bool:
        """Otherwise each lane holds two sums of 16 bits, until `finish` joins them."""
        return (
            bool(VNNI.feature(lanes, features))
            or self.bits == 8
            or not _has_halves(lanes, features)
        )

    def dot(
        self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr, features: Collection[str]
    ) -> tirx.Expr:
        lanes = sums.ty.dtype.lanes
        signed = tirx.reinterpret(str(left.ty), right)
        if VNNI.feature(lanes, features):
            return VNNI.instruction(sums, right, left)
        if not self.sums_in_words(lanes, features):
            halves, name = f"int16x{2 * lanes}", f"llvm.x86.{_IN_HALVES[lanes][1]}"
            products = tirx.call_llvm_pure_intrin(halves, name, signed, left)
            return tirx.reinterpret(str(sums.ty), tirx.reinterpret(halves, sums) + products)
        if self.bits == 4 and SDOT.feature(lanes, features):
            return SDOT.instruction(sums, left, signed)
        return self.plain_dot(sums, left, right)

    def finish(self, sums: tirx.Expr, features: Collection[str]) -> tirx.Expr:
        """The sums of a run, in 32 bits."""
        if self.sums_in_words(lanes := sums.ty.dtype.lanes, features):
            return sums
        ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
        zeros = tirx.Broadcast(tirx.const(0, "int32"), lanes)
        return PAIRS.instruction(zeros, tirx.reinterpret(str(ones.ty), sums), ones)


def _has_halves(lanes: int, features: Collection[str]) -> bool:
    return lanes in _IN_HALVES and _IN_HALVES[lanes][0] in features


#: The spare registers are for the mask, and for the products before they are added.
BY_BITS = {
    bits: Levels(
        f"levels of {bits} bits", "int8", "uint8", "int32", 4, spare_registers=2, bits=bits
    )
    for bits in (4, 8)
}
