"""Where tensors lie: inside the concatenation or padding that needs them."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

from ..layers.assembly import Assembly, assembly_of
from ..loops.tensor_layouts import reads_by_element
from .kernels import Kernel, Place
from .memory import last_uses
from .steps import (
    Arena,
    Buffer,
    Launch,
    Once,
    State,
    Step,
    Value,
    launches_in,
    rewrite_launches,
    uses_in,
    walk,
)


def placed(steps: Sequence[Step]) -> list[Step]:
    """The same work, with fewer copies."""
    views = _Views(steps)
    kept = rewrite_launches(steps, views.without_copies)
    return rewrite_launches(kept, lambda step: [views.applied(step)])


def with_lasting_borders(steps: Sequence[Step]) -> list[Step]:
    """Make padded tensors state, so that only an arena's first call fills their borders.

    Those with equal borders share a buffer, if one's last use comes before the other's first.
    """
    first_use: dict[Buffer, int] = {}
    for at, step in enumerate(walk(steps)):
        for value in step.values:
            first_use.setdefault(value.buffer, at)
    last_use, fills = last_uses(steps), _fills(steps)
    if not fills:
        return list(steps)
    opening: dict[Buffer, Launch] = {}
    shared: dict[Buffer, Buffer] = {}
    for buffer in sorted(fills, key=first_use.__getitem__):
        twins = (other for other, fill in opening.items() if fill.kernel == fills[buffer].kernel)
        shared[buffer] = next((x for x in twins if last_use[x] < first_use[buffer]), buffer)
        last_use[shared[buffer]] = last_use[buffer]
        if shared[buffer] is buffer:
            buffer.storage = State()
            opening[buffer] = replace(fills[buffer], origin="")

    def on_state(step: Launch) -> list[Launch]:
        if step in fills.values():
            return []
        values = [x._replace(buffer=shared.get(x.buffer, x.buffer)) for x in step.values]
        return [replace(step, values=values)]

    mark = Value.new((), "uint8", State())
    return [Once(mark, list(opening.values())), *rewrite_launches(steps, on_state)]


def _fills(steps: Sequence[Step]) -> dict[Buffer, Launch]:
    """The launches that only fill a border, by their buffers: those that kernels alone use."""
    passed = {x.buffer for step in walk(steps) if not isinstance(step, Launch) for x in step.values}
    fills = {}
    for step in launches_in(steps):
        if len(step.values) == 1 and assembly_of(step.kernel.func):
            buffer = step.values[0].buffer
            if isinstance(buffer.storage, Arena) and buffer not in passed:
                fills[buffer] = step
    return fills


class _Views:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._uses = uses_in(steps)
        self._inside: dict[Buffer, tuple[Value, tuple[int, ...]]] = {}
        self._is_flexible = functools.cache(_is_flexible)

    def without_copies(self, step: Launch) -> list[Launch]:
        """The later steps come first, so that a concatenation has its place before its parts."""
        if (assembly := assembly_of(step.kernel.func)) is None:
            return [step]
        *parts, whole = step.values
        self._find_among_parts(whole, parts, assembly)
        (root, corner), copied = self._where(whole), []
        for number, (value, part) in enumerate(zip(parts, assembly.parts, strict=True)):
            wanted = root, tuple(map(operator.add, corner, part.start))
            if not self._may_move(value) or self._inside.setdefault(value.buffer, wanted) != wanted:
                copied.append(number)
        launches = []
        if assembly.fill is not None:
            border = Kernel.of(step.kernel.name, assembly.kernel(copied=[]))
            launches.append(replace(step, kernel=border, values=[whole]))
        if copied:
            copy = Kernel.of(step.kernel.name, assembly._replace(fill=None).kernel(copied))
            values = [*(parts[number] for number in copied), whole]
            launches.append(replace(step, kernel=copy, values=values))
        return launches

    def applied(self, step: Launch) -> Launch:
        values, places = [], []
        for value, before in itertools.zip_longest(step.values, step.kernel.places):
            root, start = self._where(value)
            is_moved = root.buffer is not value.buffer
            values.append(root if is_moved else value)
            places.append(Place(root.shape, start) if is_moved else before)
        if not any(places):
            return step
        return replace(step, values=values, kernel=replace(step.kernel, places=tuple(places)))

    def _find_among_parts(self, whole: Value, parts: list[Value], assembly: Assembly) -> None:
        """A later concatenation may have all the same parts side by side, as in DenseNet."""
        corners = {
            (root, tuple(map(operator.sub, start, part.start)))
            for (root, start), part in zip(map(self._where, parts), assembly.parts, strict=True)
        }
        is_placed = all(value.buffer in self._inside for value in parts)
        if is_placed and len(corners) == 1 and assembly.fill is None and self._may_move(whole):
            self._inside.setdefault(whole.buffer, corners.pop())

    def _where(self, value: Value) -> tuple[Value, tuple[int, ...]]:
        return self._inside.get(value.buffer, (value, (0,) * len(value.shape)))

    def _may_move(self, value: Value) -> bool:
        return isinstance(value.buffer.storage, Arena) and all(
            isinstance(step, Launch) and use.shape == value.shape and self._is_flexible(step.kernel)
            for step, use in self._uses[value.buffer]
        )


def _is_flexible(kernel: Kernel) -> bool:
    return reads_by_element(kernel.func)
