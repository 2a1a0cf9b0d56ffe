"""Where a program's own buffers lie in its one block of memory, the arena."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..runtime.tensors import ALIGNMENT
from ..shapes.sizes import Extent, usual, varies
from .steps import Arena, Buffer, Loop, State, Step, walk


class Offsets(NamedTuple):
    """The layout of an arena whose buffers have fixed sizes."""

    offset_of: dict[Buffer, int]
    size: int


class Slots(NamedTuple):
    """The layout of an arena whose buffers vary in size: a row of slots, measured at each call."""

    slot_of: dict[Buffer, int]
    #: Each slot is as large as the largest of its sizes.
    sizes: list[list[Extent]]


Layout = Offsets | Slots


def layout_of(steps: Sequence[Step]) -> Layout:
    """Buffers that are in use at once share no byte, and the first to be used is at the start."""
    if varies(value.buffer.size for step in walk(steps) for value in step.values):
        return _in_slots(steps)
    return _at_offsets(steps)


def last_uses(steps: Sequence[Step]) -> dict[Buffer, int]:
    """Of each buffer, the number of its last step in `walk`.

    One that a loop has from before lasts to the loop's end, since the next turn needs it again.
    """
    ordered = list(walk(steps))
    last_use = {value.buffer: at for at, step in enumerate(ordered) for value in step.values}
    earlier: set[Buffer] = set()
    for at, step in enumerate(ordered):
        earlier.update(value.buffer for value in step.values)
        if isinstance(step, Loop):
            end = at + len(list(walk(step.body)))
            last_use |= {buffer: end for buffer in earlier if at <= last_use[buffer] < end}
    return last_use


def _in_slots(steps: Sequence[Step]) -> Slots:
    """Put each buffer in the free slot that is nearest to it in size."""
    slot_of: dict[Buffer, int] = {}
    sizes: list[list[Extent]] = []
    for buffer, live in _births(steps):
        taken = {slot_of[other] for other in live}
        misfits = {
            slot: abs(max(map(usual, own)) - usual(buffer.size))
            for slot, own in enumerate(sizes)
            if slot not in taken
        }
        if misfits:
            slot_of[buffer] = min(misfits, key=misfits.__getitem__)
            sizes[slot_of[buffer]] = list(dict.fromkeys([*sizes[slot_of[buffer]], buffer.size]))
        else:
            slot_of[buffer] = len(sizes)
            sizes.append([buffer.size])
    return Slots(slot_of, sizes)


def _at_offsets(steps: Sequence[Step]) -> Offsets:
    """Put each buffer at the lowest offset that is free while it lives."""
    offset_of: dict[Buffer, int] = {}
    for buffer, live in _births(steps):
        start = 0
        for other in sorted(live, key=offset_of.__getitem__):
            if start + int(buffer.size) <= offset_of[other]:
                break
            end = offset_of[other] + int(other.size)
            start = max(start, end + -end % ALIGNMENT)
        offset_of[buffer] = start
    size = max((offset + int(buffer.size) for buffer, offset in offset_of.items()), default=0)
    return Offsets(offset_of, size)


def _births(steps: Sequence[Step]) -> Iterator[tuple[Buffer, list[Buffer]]]:
    """Each buffer of the arena at its first use, with the others that are alive then."""
    last_use = last_uses(steps)
    live: list[Buffer] = []
    for at, step in enumerate(walk(steps)):
        for buffer, _, _ in step.values:
            if isinstance(buffer.storage, Arena | State) and buffer not in live:
                yield buffer, live
                live.append(buffer)
        live = [x for x in live if last_use[x] > at or isinstance(x.storage, State)]
