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
        return self.restored(weights)


class HalfWeights(NarrowWeights):
    def runs_on(self, cpu: Cpu) -> bool:
        return not cpu.features.isdisjoint({"f16c", "neon"})


class BrainWeights(NarrowWeights):
    """The upper halves of floats, as whole numbers: TVM would round a bfloat16 at every step."""

    def holds(self, weights: np.ndarray) -> bool:
        """Most language models were trained in that type, and a file has only widened it."""
        samples = weights.flat[:64], weights
        return not any(x.view("uint32").astype("uint16").any() for x in samples)

    def stored(self, weights: np.ndarray) -> np.ndarray:
        return (weights.view("uint32") >> 16).astype("uint16")

    def restored(self, weights: tirx.Expr) -> tirx.Expr:
        lanes = weights.ty.dtype.lanes
        suffix, shift = f"x{lanes}" if lanes > 1 else "", tirx.const(16, "uint32")
        words = weights.astype(f"uint32{suffix}") << (
            tirx.Broadcast(shift, lanes) if suffix else shift
        )
        return tirx.reinterpret(f"float32{suffix}", words)


BRAIN_WEIGHTS = BrainWeights("bfloat16 weights", "float32", "uint16", "float32")
HALF_WEIGHTS = HalfWeights("half weights", left="float32", right="float16", accumulator="float32")
WORD_WEIGHTS = NarrowWeights("word weights", left="float32", right="int16", accumulator="float32")
BYTE_WEIGHTS = NarrowWeights("byte weights", left="float32", right="int8", accumulator="float32")
