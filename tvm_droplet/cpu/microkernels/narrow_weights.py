"""Float32 arithmetic on weights of fewer bits, which are widened in registers.

That shrinks the library and the memory that a layer reads, for one or two more instructions a
vector.
"""

import numpy as np
from tvm import tirx

from ..cpu import Cpu
from .microkernel import Microkernel


class NarrowWeights(Microkernel):
    def widen(self, weights: tirx.Expr, lanes: int) -> tirx.Expr:
        return weights.astype(f"float32x{lanes}")


class HalfWeights(NarrowWeights):
    def runs_on(self, cpu: Cpu) -> bool:
        return not cpu.features.isdisjoint({"f16c", "neon"})


def has_empty_lower_half(floats: np.ndarray) -> bool:
    """Whether they are all bfloat16, as the weights of most language models were."""
    return not any(x.view("uint32").astype("uint16").any() for x in (floats.flat[:64], floats))


def upper_half(floats: np.ndarray) -> np.ndarray:
    return (floats.view("uint32") >> 16).astype("uint16")


def from_upper_half(bits: tirx.Expr) -> tirx.Expr:
    """One float or a vector of them."""
    lanes = bits.ty.dtype.lanes
    suffix, shift = f"x{lanes}" if lanes > 1 else "", tirx.const(16, "uint32")
    words = bits.astype(f"uint32{suffix}") << (tirx.Broadcast(shift, lanes) if suffix else shift)
    return tirx.reinterpret(f"float32{suffix}", words)


HALF_WEIGHTS = HalfWeights("half weights", left="float32", right="float16", accumulator="float32")
WORD_WEIGHTS = NarrowWeights("word weights", left="float32", right="int16", accumulator="float32")
BYTE_WEIGHTS = NarrowWeights("byte weights", left="float32", right="int8", accumulator="float32")
