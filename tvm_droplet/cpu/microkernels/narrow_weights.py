"""Float32 arithmetic on weights of fewer bits, which are widened in registers.

That shrinks the library and the memory that a layer reads, for one or two more instructions a
vector.
"""

from tvm import tirx

from ..cpu import Cpu
from .microkernel import Microkernel


class NarrowWeights(Microkernel):
    def widen(self, weights: tirx.Expr, lanes: int) -> tirx.Expr:
        return weights.astype(f"float32x{lanes}")


class HalfWeights(NarrowWeights):
    def runs_on(self, cpu: Cpu) -> bool:
        return not cpu.features.isdisjoint({"f16c", "neon"})


HALF_WEIGHTS = HalfWeights("half weights", left="float32", right="float16", accumulator="float32")
WORD_WEIGHTS = NarrowWeights("word weights", left="float32", right="int16", accumulator="float32")
BYTE_WEIGHTS = NarrowWeights("byte weights", left="float32", right="int8", accumulator="float32")
