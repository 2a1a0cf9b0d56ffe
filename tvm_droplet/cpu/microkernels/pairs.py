"""``pmaddwd``, on bytes that are widened to 16 bits.

x86's instruction for the bytes themselves adds its pairs in 16 bits, and saturates.
"""

from tvm import tirx

from .integer_dot import IntegerDot

_INTRINSICS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


class Pairs(IntegerDot):
    def instruction(self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr) -> tirx.Expr:
        name = f"llvm.x86.{_INTRINSICS[sums.ty.dtype.lanes]}"
        return sums + tirx.call_llvm_pure_intrin(str(sums.ty), name, left, right)


PAIRS = Pairs(
    "pairs",
    left="int16",
    right="int8",
    accumulator="int32",
    group=2,
    features={4: "sse2", 8: "avx2", 16: "avx512bw"},
    spare_registers=1,  # for the products, before they are added
    is_implied=True,
)
