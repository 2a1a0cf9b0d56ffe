"""A template's settings as points of the search."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import Schedule, Trace

from ..layers.templates.catalogue import SETTINGS, note_settings, settings_in
from ..layers.templates.template import Settings, Template
from .core.axes import Values
from .subspace import Subspace

_RIVAL_TILES = 3  # at each stride


def settings_of(trace: Trace) -> Settings | None:
    for inst in trace.insts[1:2]:
        if inst.kind.name == "Annotate" and inst.attrs[0] == SETTINGS:
            return settings_in(inst.inputs[1])[1]
    return None


class TemplateSketch:
    def __init__(self, mod: tvm.IRModule, template: Template) -> None:
        self._mod, self._template, self._names = mod, template, list(template.options)

    def read(self, trace: Trace) -> Values:
        settings = {**self._template.default, **(settings_of(trace) or {})}
        return tuple(settings[name] for name in self._names)

    def replay(self, values: Values, postprocs: Sequence[Any], seed: int) -> Schedule:
        settings = dict(zip(self._names, values, strict=True))
        return note_settings(Schedule(self._mod), self._template, settings)

    def valid_locations(self, values: Values) -> dict[int, tuple[int, ...]]:
        return {}


class TemplateSubspace(Subspace):
    def __init__(self, template: Template) -> None:
        self._options = dict(template.options)
        super().__init__([], tuple(template.default[name] for name in self._options))
        self._has_begun = False

    def fitted(self, rng: np.random.Generator) -> Values:
        """The default at first, and then points that are a step or two from it."""
        values, steps = self.example, self._has_begun * int(rng.integers(1, 3))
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
        for position, options in enumerate(self._options.values()):
            for other in _steps(options, values[position], stride):
                yield (*values[:position], other, *values[position + 1 :])

    def describe(self, old: Values, new: Values) -> list[str]:
        triples = zip(self._options, old, new, strict=True)
        return [f"{name}: {_text(a)} to {_text(b)}" for name, a, b in triples if a != b]

    def features(self, values: Values) -> list[float]:
        found: list[float] = []
        for options, value in zip(self._options.values(), values, strict=True):
            if isinstance(value, str):
                found.append(float(value == options[0]))
            else:
                found += (0.7 * np.log2(np.array(value, float, ndmin=1) + 1)).tolist()
        return found

    def basin(self, values: Values) -> tuple[Any, ...]:
        return tuple(value for value in values if isinstance(value, str | tuple))


def _steps(options: Sequence[Any], value: Any, stride: int) -> list[Any]:
    if isinstance(value, tuple):  # tiles are listed best first
        others = [option for option in options if option != value]
        return others[_RIVAL_TILES * (stride - 1) : _RIVAL_TILES * stride]
    larger, smaller = [x for x in options if x > value], [x for x in options[::-1] if x < value]
    return sorted(larger)[stride - 1 : stride] + sorted(smaller)[::-1][stride - 1 : stride]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
