"""A function as a list of steps on buffers, and where in one arena those lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from .kernels import Kernel

ALIGNMENT = 64


def bytes_of(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


@dataclass(eq=False)
class Buffer:
    """A weight, else an argument of its routine, else a place in the arena."""

    size: int
    weight: Any = None  # a tensor of TVM's
    argument: int | None = None
    offset: int = 0
    is_lasting: bool = False  # it keeps its values for the next call


class Value(NamedTuple):
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: str


class Step(NamedTuple):
    """A copy goes from the first value to the second. A call's last value is its callee's arena.

    The steps from "once" to "end" run while its value, the first byte of an arena, is still zero.
    """

    kind: Literal["kernel", "call", "copy", "clear", "once", "if", "else", "end"]
    values: Sequence[Value] = ()
    callee: str = ""  # of a call
    kernel: Kernel | None = None
    origin: str = ""  # the model's node that a kernel ends with


@dataclass
class Routine:
    """Its arguments are the inputs, and then the places for the results."""

    steps: list[Step] = field(default_factory=list)
    arena_bytes: int = 0


def lay_out(steps: Sequence[Step]) -> int:
    """Put each buffer at the lowest offset that is free while it lives. Returns the size."""
    last_use = {value.buffer: at for at, step in enumerate(steps) for value in step.values}
    live: list[Buffer] = []
    size = 0
    for at, step in enumerate(steps):
        for buffer, _, _ in step.values:
            if buffer.weight is None and buffer.argument is None and buffer not in live:
                buffer.offset = _first_gap(live, buffer.size)
                live.append(buffer)
                size = max(size, buffer.offset + buffer.size)
        live = [buffer for buffer in live if last_use[buffer] > at or buffer.is_lasting]
    return size


def _first_gap(live: Sequence[Buffer], size: int) -> int:
    start = 0
    for other in sorted(live, key=lambda buffer: buffer.offset):
        if start + size <= other.offset:
            break
        start = max(start, -(-(other.offset + other.size) // ALIGNMENT) * ALIGNMENT)
    return start
