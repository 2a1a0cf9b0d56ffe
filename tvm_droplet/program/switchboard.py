"""One program that holds every layer in several arithmetics, with a switch for each.

Any mixture then runs without being linked, exactly as its own library would. The switches are
weights, so this is for a program that stays in this process.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tvm
from tvm.runtime import Tensor

from .program import Program
from .steps import If, Launch, Step, Value, Weight, rewrite_launches


class Alternative(NamedTuple):
    """A launch that can take the place of another. Both go by their numbers in a profile."""

    layer: str
    arithmetic: str
    launch: int
    exact_launch: int


class Switchboard:
    def __init__(self, exact: Program, others: Mapping[str, Program]) -> None:
        """The `others`, by their arithmetic, differ from `exact` only in kernels and weights."""
        self._switches: dict[tuple[str, str], Tensor] = {}
        twins: dict[Launch, dict[str, Launch]] = {launch: {} for launch in exact.launches}
        for name, other in others.items():
            for ours, theirs in zip(exact.launches, other.launches, strict=True):
                if theirs.kernel.name != ours.kernel.name:
                    twins[ours][name] = replace(theirs, values=list(_values(ours, theirs)))

        def switched(launch: Launch) -> list[Step]:
            step: Step = launch
            for name, twin in twins[launch].items():
                switch = self._switches.setdefault((launch.origin, name), _switch())
                step = If(Value.new((), "uint8", Weight(switch)), [twin], [step])
            return [step]

        self.program = replace(exact, steps=rewrite_launches(exact.steps, switched))
        numbers = {launch: number for number, launch in enumerate(self.program.launches)}
        self.alternatives = [
            Alternative(launch.origin, name, numbers[twin], numbers[launch])
            for launch, own in twins.items()
            for name, twin in own.items()
        ]

    def set(self, mixture: Mapping[str, str]) -> None:
        """Each layer that it names gets that arithmetic, and the others their own."""
        for (layer, name), switch in self._switches.items():
            switch.copyfrom(np.asarray(mixture.get(layer) == name, "uint8"))


def _switch() -> Tensor:
    return tvm.runtime.tensor(np.zeros((), "uint8"))


def _values(ours: Launch, theirs: Launch) -> Iterator[Value]:
    """Their weights among our other tensors."""
    others = (value for value in ours.values if not _is_weight(value))
    return (value if _is_weight(value) else next(others) for value in theirs.values)


def _is_weight(value: Value) -> bool:
    return isinstance(value.buffer.storage, Weight)
