"""The kinds of arithmetic that a layer of floats can have, where the user allows an error."""

from typing import NamedTuple

from .cpu import Cpu
from .microkernels import BYTE_WEIGHTS, SDOT, VNNI, WORD_WEIGHTS, WORDS, Microkernel

EXACT = "float32"  # the name of a layer's own arithmetic


class Arithmetic(NamedTuple):
    name: str  # users see it, and work directories store it
    #: A CPU gets the first of these that it has.
    microkernels: tuple[Microkernel, ...]
    #: Whether its error is small beside the norms of a sum's two sides, whatever their values.
    is_bounded: bool
    #: Whether a convolution keeps Winograd's transforms, which magnify what is rounded.
    may_transform: bool = False

    def microkernel_on(self, cpu: Cpu) -> Microkernel | None:
        return next((x for x in self.microkernels if x.runs_on(cpu)), None)


INT16 = Arithmetic("int16", (WORDS,), is_bounded=True, may_transform=True)
INT8 = Arithmetic("int8", (VNNI, SDOT), is_bounded=False)
INT16_DIRECT = Arithmetic("int16 direct", (WORDS,), is_bounded=True)
INT16_WEIGHTS = Arithmetic("int16 weights", (WORD_WEIGHTS,), is_bounded=True)
INT8_WEIGHTS = Arithmetic("int8 weights", (BYTE_WEIGHTS,), is_bounded=False)

#: By name. Those that mostly gain more come first, in case the time does not reach for all.
ARITHMETICS = {x.name: x for x in (INT16, INT8, INT16_DIRECT, INT16_WEIGHTS, INT8_WEIGHTS)}
