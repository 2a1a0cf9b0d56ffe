"""Integers of 16 bits on both sides: ``vpdpwssd``, or without VNNI ``pmaddwd`` and a sum."""

from collections.abc import Collection

from tvm import tirx

from .pairs import PAIRS, Pairs
from .vnni import VNNI


class Words(Pairs):
    def dot(
        self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr, features: Collection[str]
    ) -> tirx.Expr:
        lanes = sums.ty.dtype.lanes
        if not VNNI.feature(lanes, features):
            return super().dot(sums, left, right, features)
        # No sum reaches the limit, but LLVM may split the form that does not saturate in two.
        name = f"llvm.x86.avx512.vpdpwssds.{32 * lanes}"
        return tirx.call_llvm_pure_intrin(str(sums.ty), name, sums, left, right)


WORDS = Words(
    "words",
    left="int16",
    right="int16",
    accumulator="int32",
    group=2,
    features=PAIRS.features,
    spare_registers=PAIRS.spare_registers,
)
