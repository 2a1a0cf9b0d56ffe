"""What a program is made of: buffers that know their storage, and the steps that work on them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from tvm.runtime import Tensor

from ..shapes.sizes import Extent, Variable
from .kernels import Kernel


@dataclass(frozen=True, eq=False)
class Weight:
    """Constant, and a part of the library."""

    tensor: Tensor


@dataclass(frozen=True)
class Argument:
    """The caller's memory. A program takes its inputs, and then the places for its results."""

    position: int


@dataclass(frozen=True)
class Arena:
    """Scratch memory, which other buffers have before its first use and after its last."""


@dataclass(frozen=True)
class State:
    """Memory that keeps its values for the next call, as the border of a padded tensor must."""


Storage = Weight | Argument | Arena | State


@dataclass(eq=False)
class Buffer:
    size: Extent  # in bytes
    storage: Storage = field(default_factory=Arena)


class Value(NamedTuple):
    """A tensor. Several may be views of one buffer."""

    buffer: Buffer
    shape: tuple[Extent, ...]
    dtype: str

    @staticmethod
    def new(shape: tuple[Extent, ...], dtype: str, storage: Storage | None = None) -> "Value":
        """With a buffer of its own, by default in the arena."""
        return Value(Buffer(bytes_of(shape, dtype), storage or Arena()), shape, dtype)


def bytes_of(shape: Sequence[Extent], dtype: str) -> Extent:
    return math.prod(shape) * np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Launch:
    """Run a kernel."""

    kernel: Kernel
    values: Sequence[Value]
    origin: str = ""  # the model's node that the kernel ends with
    results: int = 1  # so many of the last values are written
    #: What the kernel takes for some of its variables, in place of the call's own sizes.
    sizes: Mapping[Variable, Extent] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Copy:
    source: Value
    destination: Value

    @property
    def values(self) -> Sequence[Value]:
        return self.source, self.destination


@dataclass(frozen=True, eq=False)
class Move:
    """Copy `count` positions along an axis, from the `first` of one tensor `to` one of another."""

    source: Value
    destination: Value
    axis: int
    count: Extent
    first: Extent = 0
    to: Extent = 0
    #: For each sequence of the batch, a position up to `to` that takes its place. Zeros fill up.
    starts: Value | None = None

    @property
    def values(self) -> Sequence[Value]:
        return self.source, *([] if self.starts is None else [self.starts]), self.destination


@dataclass(frozen=True, eq=False)
class Clear:
    """Fill a tensor with zeros."""

    tensor: Value

    @property
    def values(self) -> Sequence[Value]:
        return (self.tensor,)


@dataclass(frozen=True, eq=False)
class Stack:
    """Copy a result of one turn of a loop to that turn's row in the results of all."""

    row: Value
    stack: Value

    @property
    def values(self) -> Sequence[Value]:
        return self.row, self.stack


@dataclass(frozen=True, eq=False)
class Loop:
    """Run the body so many times, or until its condition is false before a turn."""

    times: Extent | None  # `None` for no limit
    condition: Value | None
    body: Sequence["Step"]

    @property
    def stacks(self) -> list[Value]:
        return [step.stack for step in self.body if isinstance(step, Stack)]

    @property
    def values(self) -> Sequence[Value]:
        return self.stacks if self.condition is None else [self.condition, *self.stacks]


@dataclass(frozen=True, eq=False)
class If:
    condition: Value
    then: Sequence["Step"]
    otherwise: Sequence["Step"]

    @property
    def values(self) -> Sequence[Value]:
        return (self.condition,)


@dataclass(frozen=True, eq=False)
class Once:
    """Set up the state. The body runs if the mark, the first byte of the arena, is zero.

    The runtime clears that byte whenever the state is lost.
    """

    mark: Value
    body: Sequence["Step"]

    @property
    def values(self) -> Sequence[Value]:
        return (self.mark,)


#: The `values` of a step are those that it uses itself, without those of the steps inside it.
Step = Launch | Copy | Move | Clear | Stack | Loop | If | Once


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """All steps in the order in which they are written, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from walk([*step.then, *step.otherwise])
        elif isinstance(step, Once | Loop):
            yield from walk(step.body)


def launches_in(steps: Sequence[Step]) -> list[Launch]:
    return [step for step in walk(steps) if isinstance(step, Launch)]


def uses_in(steps: Sequence[Step]) -> defaultdict[Buffer, list[tuple[Step, Value]]]:
    """Of each buffer, in their order."""
    uses = defaultdict[Buffer, list[tuple[Step, Value]]](list)
    for step in walk(steps):
        for value in step.values:
            uses[value.buffer].append((step, value))
    return uses


def rewrite(steps: Sequence[Step], rule: Callable[[Step], Sequence[Step]]) -> list[Step]:
    """Put what `rule` makes of each step that holds no others in its place, the last one first."""
    backwards: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, If):
            otherwise = rewrite(step.otherwise, rule)
            backwards.append(If(step.condition, rewrite(step.then, rule), otherwise))
        elif isinstance(step, Once | Loop):
            backwards.append(replace(step, body=rewrite(step.body, rule)))
        else:
            backwards += reversed(rule(step))
    return backwards[::-1]


def rewrite_launches(steps: Sequence[Step], rule: Callable[[Launch], Sequence[Step]]) -> list[Step]:
    return rewrite(steps, lambda step: rule(step) if isinstance(step, Launch) else [step])
