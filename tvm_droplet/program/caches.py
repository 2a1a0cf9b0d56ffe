"""Let a program's caches grow in place.

A state passes one memory as both a cache and its successor, with room for the whole context along
the axis. A call without one passes two, each as long as it needs to be. The same code serves both,
since kernels take the room as a size, and the past is moved only if it lies elsewhere.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from ..graph.marks import APPENDS
from ..layers.assembly import assembly_of
from ..loops.tensor_layouts import reads_by_element
from ..shapes.sizes import Variable, expression_of, size_of
from .kernels import Place
from .steps import Arena, Buffer, Copy, Launch, Move, Step, Storage, Value, rewrite, uses_in


class Cache(NamedTuple):
    past: Value  # an input
    copies: Sequence[Copy]  # that write its successor: one, or one in each branch
    axis: int


def with_growing_caches(
    steps: Sequence[Step], caches: Sequence[Cache], room: Variable
) -> list[Step]:
    """`room` is 0 in a call without a state."""
    growth = _Growth(steps, room)
    for cache in caches:
        growth.add(cache)
    return [*growth.opening, *rewrite(steps, growth.rule)]


class _Growth:
    def __init__(self, steps: Sequence[Step], room: Variable) -> None:
        self._uses, self._room = uses_in(steps), room
        self._in_place: dict[Buffer, Value] = {}  # successors that kernels read where they lie
        self._replaced: dict[Step, list[Step]] = {}
        self.opening: list[Step] = []

    def add(self, cache: Cache) -> None:
        past, axis = cache.past, cache.axis
        stored = self._with_room(past, past.buffer.storage, axis)
        for copy in cache.copies:
            whole = self._with_room(copy.source, copy.destination.buffer.storage, axis)
            if append := self._append_before(copy, cache):
                self._replaced |= {
                    append: self._appending(append, copy, stored, whole, axis),
                    copy: [],
                }
            else:
                self._replaced[copy] = [Move(copy.source, whole, axis, copy.source.shape[axis])]
        # Any other reader gets the past as it was, and without gaps.
        if any(step not in self._replaced for step, _ in self._uses[past.buffer]):
            past.buffer.storage = Arena()
            self.opening.append(Move(stored, past, axis, past.shape[axis]))

    def rule(self, step: Step) -> list[Step]:
        if step in self._replaced:
            return self._replaced[step]
        if not isinstance(step, Launch):
            return [step]
        wholes = [self._in_place.get(value.buffer) for value in step.values]
        if not any(wholes):
            return [step]
        values = [whole or value for whole, value in zip(wholes, step.values, strict=True)]
        places = tuple(whole and Place(whole.shape, (0,) * len(whole.shape)) for whole in wholes)
        return [replace(step, values=values, kernel=replace(step.kernel, places=places))]

    def _append_before(self, copy: Copy, cache: Cache) -> Launch | None:
        (maker, made), *_ = self._uses[copy.source.buffer]
        if not isinstance(maker, Launch) or maker in self._replaced or made is not maker.values[-1]:
            return None
        is_append = maker.kernel.func.attrs.get(APPENDS) == cache.axis
        is_whole = len(made.shape) == len(copy.source.shape) == len(cache.past.shape)
        return maker if is_append and is_whole and maker.values[0] == cache.past else None

    def _appending(
        self, append: Launch, copy: Copy, stored: Value, whole: Value, axis: int
    ) -> list[Step]:
        past, new, *starts, present = append.values
        held, whole = past.shape[axis], self._with_room(present, whole.buffer.storage, axis)
        moves: list[Step] = [
            Move(stored, whole, axis, held),
            Move(new, whole, axis, new.shape[axis], to=held, starts=next(iter(starts), None)),
        ]
        readers = [use for use in self._uses[present.buffer] if use[0] not in (append, copy)]
        if all(_is_flexible(step) and value.shape == present.shape for step, value in readers):
            self._in_place[present.buffer] = whole
            return moves
        return [*moves, Move(whole, present, axis, present.shape[axis])]

    def _with_room(self, value: Value, storage: Storage, axis: int) -> Value:
        shape = list(value.shape)
        shape[axis] = size_of(tirx.max(self._room.var, expression_of(shape[axis])))
        return Value.new(tuple(shape), value.dtype, storage)


def _is_flexible(step: Step) -> bool:
    """Whether it can read a tensor that has gaps."""
    if not isinstance(step, Launch):
        return False
    return reads_by_element(step.kernel.func) and assembly_of(step.kernel.func) is None
