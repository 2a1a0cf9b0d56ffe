"""What the instructions that add up products of small integers share. None can saturate."""

from collections.abc import Collection
from functools import reduce

from tvm import tirx

from .microkernel import Microkernel


class IntegerDot(Microkernel):
    """Each lane of 32 bits takes a group of neighbours from both operands. Weights are signed."""

    def accumulate(
        self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr, features: Collection[str]
    ) -> tirx.Expr:
        length = sums.ty.dtype.lanes * self.group
        return self.dot(sums, tirx.reinterpret(f"{self.left}x{length}", left), right, features)

    def dot(
        self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr, features: Collection[str]
    ) -> tirx.Expr:
        """Of two vectors of small integers. Without the instruction, in plain arithmetic."""
        lanes = sums.ty.dtype.lanes
        length = lanes * self.group
        right = right.astype(f"int{32 // self.group}x{length}")
        if self.feature(lanes, features):
            return self.instruction(sums, left, right)
        return self.plain_dot(sums, left, right)

    def plain_dot(self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr) -> tirx.Expr:
        length = sums.ty.dtype.lanes * self.group
        products = left.astype(f"int32x{length}") * right.astype(f"int32x{length}")
        places = (range(first, length, self.group) for first in range(self.group))
        return reduce(tirx.Add, (tirx.Shuffle([products], list(at)) for at in places), sums)

    def instruction(self, sums: tirx.Expr, left: tirx.Expr, right: tirx.Expr) -> tirx.Expr:
        raise NotImplementedError
