"""Combine the lanes of vectors, and fill them with a number."""

from collections.abc import Callable, Sequence

from tvm import tirx

from .code import Code

Combine = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]


def across_lanes(code: Code, combine: Combine, vectors: Sequence[tirx.Expr]) -> tirx.Expr:
    """A lane for each of the vectors, whose number is a power of two. One gives a plain number.

    Each step halves the lanes that a vector has left, and two then share a register.
    """
    parts, each = list(map(code.let, vectors)), code.lanes
    while each > 1:
        pairs = [parts[first : first + 2] for first in range(0, len(parts), 2)]
        width = sum(part.ty.dtype.lanes for part in pairs[0])
        low = [lane for lane in range(width) if lane % each < each // 2]
        high = [lane + each // 2 for lane in low]
        parts = [code.let(combine(tirx.Shuffle(x, low), tirx.Shuffle(x, high))) for x in pairs]
        each //= 2
    if len(vectors) > 1:
        return parts[0]
    # TVM would write all of this into any loop that uses it, and then fail to vectorise that.
    result = code.scratch((1,), str(parts[0].ty))
    code.store(result, [0], parts[0])
    return code.let(result[0])


def like(other: tirx.Expr, number: float) -> tirx.Expr:
    """The number in the other's type, and in each of its lanes."""
    dtype, _, lanes = str(other.ty).partition("x")
    value = tirx.const(number if "int" in dtype else float(number), dtype)
    return tirx.Broadcast(value, int(lanes)) if lanes else value
