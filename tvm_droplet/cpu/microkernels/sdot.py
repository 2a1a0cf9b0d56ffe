"""Arm's ``sdot``: signed bytes, four to a lane."""

from tvm import tirx

from .integer_dot import IntegerDot


class Sdot(IntegerDot):
    def instruction(self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr) -> tirx.Expr:
        return tirx.call_llvm_pure_intrin(str(sums.ty), "llvm.aarch64.neon.sdot", sums, left, right)


SDOT = Sdot(
    "sdot",
    left="int8",
    right="int8",
    accumulator="int32",
    group=4,
    features={4: "dotprod"},
    is_implied=True,
)
