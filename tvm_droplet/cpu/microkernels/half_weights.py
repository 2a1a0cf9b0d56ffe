"""Float32 arithmetic on the weights of a float16 file, which are widened in registers.

That halves the library and the memory that a layer reads, for one more instruction a vector.
"""

from tvm import tirx

from ..cpu import Cpu
from .microkernel import Microkernel


class HalfWeights(Microkernel):
    def runs_on(self, cpu: Cpu) -> bool:
        return not cpu.features.isdisjoint({"f16c", "neon"})

    def widen(self, weights: tirx.Expr, lanes: int) -> tirx.Expr:
        return weights.astype(f"float32x{lanes}")


HALF_WEIGHTS = HalfWeights("half weights", left="float32", right="float16", accumulator="float32")
