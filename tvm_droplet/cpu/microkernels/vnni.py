"""``vpdpbusd``: unsigned bytes times signed ones, four to a lane."""

from tvm import tirx

from .integer_dot import IntegerDot


class Vnni(IntegerDot):
    def instruction(self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr) -> tirx.Expr:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.ty.dtype.lanes}"
        # This LLVM wants bytes here, where TVM's own intrinsics give it words.
        as_signed = tirx.reinterpret(str(right.ty), left)
        return tirx.call_llvm_pure_intrin(str(sums.ty), name, sums, as_signed, right)


VNNI = Vnni(
    "vnni",
    left="uint8",
    right="int8",
    accumulator="int32",
    group=4,
    features={8: "avxvnni", 16: "avx512vnni"},
    is_implied=True,
)
