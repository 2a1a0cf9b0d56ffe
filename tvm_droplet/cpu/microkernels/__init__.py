"""The instructions that layers multiply with, one in each file."""

from ..cpu import Cpu
from .float32 import FLOAT32
from .microkernel import Microkernel
from .narrow_weights import BRAIN_WEIGHTS, BYTE_WEIGHTS, HALF_WEIGHTS, WORD_WEIGHTS
from .pairs import PAIRS
from .sdot import SDOT
from .vnni import VNNI
from .words import WORDS

#: Of those that suit a layer and a CPU, the first is the rule's choice.
MICROKERNELS: tuple[Microkernel, ...] = (
    HALF_WEIGHTS,
    FLOAT32,
    BRAIN_WEIGHTS,
    VNNI,
    SDOT,
    PAIRS,
)
#: These serve only layers whose floats have been rounded: see `cpu.arithmetics`.
_FOR_ROUNDED = WORDS, WORD_WEIGHTS, BYTE_WEIGHTS


def for_floats(cpu: Cpu) -> list[Microkernel]:
    return [x for x in MICROKERNELS if x.left == "float32" and x.runs_on(cpu)]


def for_stored_floats(dtype: str) -> Microkernel | None:
    """That which keeps floats in this type."""
    return next((x for x in MICROKERNELS if x.left == "float32" and x.right == dtype), None)


def for_bytes(cpu: Cpu) -> Microkernel:
    """On a CPU that has none of them, pairs in plain arithmetic."""
    return next((x for x in MICROKERNELS if x.accumulator == "int32" and x.runs_on(cpu)), PAIRS)


def named(name: str) -> Microkernel:
    return next(x for x in (*MICROKERNELS, *_FOR_ROUNDED) if x.name == name)


def implied_by(left: str) -> Microkernel:
    """That of a kernel which names none, and whose inputs have this type."""
    return next(x for x in MICROKERNELS if x.is_implied and x.left == left)
