"""What a program is made of: buffers that know their storage, and the steps that work on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from tvm.runtime import Tensor

from ..shapes.sizes import Extent
from .kernels import Kernel


@dataclass(frozen=True, eq=False)
class Weight:
    """Constant, and a part of the library."""

    tensor: Tensor


@dataclass(frozen=True)
class Argument:
    """The caller's memory. A routine takes its inputs, and then the places for its results."""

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


@dataclass(frozen=True, eq=False)
class Copy:
    source: Value
    destination: Value

    @property
    def values(self) -> Sequence[Value]:
        return self.source, self.destination


@dataclass(frozen=True, eq=False)
class Clear:
    """Fill a tensor with zeros."""

    tensor: Value

    @property
    def values(self) -> Sequence[Value]:
        return (self.tensor,)


@dataclass(frozen=True, eq=False)
class Call:
    """Run another routine, whose arena is a buffer of this one."""

    callee: str
    arguments: Sequence[Value]
    arena: Value

    @property
    def values(self) -> Sequence[Value]:
        return *self.arguments, self.arena


class Carried(NamedTuple):
    """A state of a loop. The turns write to `spare` and `last` alternately, and end with `last`."""

    first: Value
    spare: Value
    last: Value


class Stacked(NamedTuple):
    """An output of a loop. Each turn writes to `row`, which is then copied into `stack`."""

    row: Value
    stack: Value


@dataclass(frozen=True, eq=False)
class Loop:
    """Run another routine many times.

    That takes the states, the `given` values, and places for the next states and for the rows.
    """

    callee: str
    times: int
    states: Sequence[Carried]
    given: Sequence[Value]
    outputs: Sequence[Stacked]
    arena: Value

    @property
    def values(self) -> Sequence[Value]:
        return *chain(*self.states), *self.given, *chain(*self.outputs), self.arena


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
Step = Launch | Copy | Clear | Call | Loop | If | Once


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """All steps in the order in which they are written, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from walk([*step.then, *step.otherwise])
        elif isinstance(step, Once):
            yield from walk(step.body)


def launches_in(steps: Sequence[Step]) -> list[Launch]:
    return [step for step in walk(steps) if isinstance(step, Launch)]


def rewrite_launches(steps: Sequence[Step], rule: Callable[[Launch], list[Launch]]) -> list[Step]:
    """Put what `rule` makes of each launch in its place. It sees the last launch first."""
    backwards: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, Launch):
            backwards += reversed(rule(step))
        elif isinstance(step, If):
            otherwise = rewrite_launches(step.otherwise, rule)
            backwards.append(If(step.condition, rewrite_launches(step.then, rule), otherwise))
        elif isinstance(step, Once):
            backwards.append(replace(step, body=rewrite_launches(step.body, rule)))
        else:
            backwards.append(step)
    return backwards[::-1]
