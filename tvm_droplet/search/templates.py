"""A template's settings as points of the search."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tvm
from tvm.s_tir import Schedule, Trace

from ..experience.experience import Experience
from ..experience.likeness import Likeness
from ..experience.starts import first_settings
from ..layers.knob import Settings, changes
from ..layers.layer import Layer
from ..layers.settings import SETTINGS, note_settings, settings_in
from .core.axes import Values
from .subspace import Subspace


def settings_of(trace: Trace) -> Settings | None:
    for inst in trace.insts[1:2]:
        if inst.kind.name == "Annotate" and inst.attrs[0] == SETTINGS:
            return settings_in(inst.inputs[1])[1]
    return None


class TemplateSketch:
    def __init__(self, mod: tvm.IRModule, template: Layer) -> None:
        self._mod, self._template, self._names = mod, template, list(template.options)

    def read(self, trace: Trace) -> Values:
        settings = {**self._template.default, **(settings_of(trace) or {})}
        return tuple(settings[name] for name in self._names)

    def replay(self, values: Values, postprocs: Sequence[object], seed: int) -> Schedule:
        settings = dict(zip(self._names, values, strict=True))
        return note_settings(Schedule(self._mod), self._template, settings)

    def valid_locations(self, values: Values) -> dict[int, tuple[int, ...]]:
        return {}


class TemplateSubspace(Subspace):
    def __init__(self, template: Layer) -> None:
        self._template, self._knobs = template, template.knobs
        super().__init__([], tuple(knob.default for knob in self._knobs))
        self._has_begun = False

    def settings(self, values: Values) -> Settings:
        return {knob.name: value for knob, value in zip(self._knobs, values, strict=True)}

    def start(self, likeness: Likeness, experience: Experience) -> Values:
        return tuple(first_settings(self._template, likeness, experience).values())

    def fitted(self, rng: np.random.Generator) -> Values:
        """The default at first, and then points that are a step or two from it."""
        values, steps = self.example, int(rng.integers(1, 3)) if self._has_begun else 0
        self._has_begun = True
        for _ in range(steps):
            others = list(self.moves(values, 1, {})) or [values]
            values = others[rng.integers(len(others))]
        return values

    def could_unroll_less(self, values: Values) -> bool:
        return False

    def moves(
        self, values: Values, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Values]:
        for position, knob in enumerate(self._knobs):
            for other in knob.neighbours(values[position], stride):
                yield (*values[:position], other, *values[position + 1 :])

    def describe(self, old: Values, new: Values) -> list[str]:
        return changes(self.settings(old), self.settings(new))

    def kinds(self, old: Values, new: Values) -> list[str]:
        triples = zip(self._knobs, old, new, strict=True)
        return [knob.kind_of(a, b) for knob, a, b in triples if a != b]

    def basin(self, values: Values) -> tuple[object, ...]:
        return tuple(value for value in values if isinstance(value, str | tuple))
