"""A function as a list of steps on buffers, and where in one arena those lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ..shapes.sizes import Extent, usual, varies
from .kernels import Kernel

ALIGNMENT = 64


def bytes_of(shape: Sequence[Extent], dtype: str) -> Extent:
    return math.prod(shape) * np.dtype(dtype).itemsize


@dataclass(eq=False)
class Buffer:
    """A weight, else an argument of its routine, else a place in the arena."""

    size: Extent
    weight: Any = None  # a tensor of TVM's
    argument: int | None = None
    offset: int = 0
    slot: int | None = None  # in place of the offset, where sizes vary
    is_lasting: bool = False  # it keeps its values for the next call


class Value(NamedTuple):
    buffer: Buffer
    shape: tuple[Extent, ...]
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
    #: Where sizes vary, the arena has slots instead. Each is as large as the largest of these.
    slots: Sequence[Sequence[Extent]] = ()


def laid_out(steps: Sequence[Step]) -> Routine:
    if varies(value.buffer.size for step in steps for value in step.values):
        return Routine(list(steps), 0, _fill_slots(steps))
    return Routine(list(steps), _fill_gaps(steps))


def _fill_slots(steps: Sequence[Step]) -> list[list[Extent]]:
    """Put each buffer in the free slot that is nearest to it in size. Returns the slots' sizes."""
    slots: list[dict[Extent, None]] = []
    for buffer, live in _births(steps):
        free = set(range(len(slots))) - {other.slot for other in live}
        misfits = {
            slot: abs(max(map(usual, slots[slot])) - usual(buffer.size)) for slot in sorted(free)
        }
        buffer.slot = min(misfits, key=misfits.__getitem__, default=len(slots))
        slots += [{}] * (not free)
        slots[buffer.slot][buffer.size] = None
    return [list(sizes) for sizes in slots]


def _fill_gaps(steps: Sequence[Step]) -> int:
    """Put each buffer at the lowest offset that is free while it lives. Returns the size."""
    size = 0
    for buffer, live in _births(steps):
        buffer.offset = _first_gap(live, buffer.size)
        size = max(size, buffer.offset + buffer.size)
    return size


def _births(steps: Sequence[Step]) -> Iterator[tuple[Buffer, list[Buffer]]]:
    """Each buffer of the arena at its first use, with the others that are alive then."""
    last_use = {value.buffer: at for at, step in enumerate(steps) for value in step.values}
    live: list[Buffer] = []
    for at, step in enumerate(steps):
        for buffer, _, _ in step.values:
            if buffer.weight is None and buffer.argument is None and buffer not in live:
                yield buffer, live
                live.append(buffer)
        live = [buffer for buffer in live if last_use[buffer] > at or buffer.is_lasting]


def _first_gap(live: Sequence[Buffer], size: int) -> int:
    start = 0
    for other in sorted(live, key=lambda buffer: buffer.offset):
        if start + size <= other.offset:
            break
        start = max(start, -(-(other.offset + other.size) // ALIGNMENT) * ALIGNMENT)
    return start
