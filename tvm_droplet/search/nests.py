"""The plans of a kernel that is no series of plain loop nests, as points of the search."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import Schedule, Trace

from ..cpu.cpu import Cpu
from ..loops.nests import words
from ..loops.nests.arrangement import Arrangement
from ..loops.nests.notes import nest_plan_of, noted
from ..loops.nests.options import NestPlan, nest_plan_from, options_of
from ..loops.nests.stages import Nest
from .axes import directions
from .subspace import Subspace

_NEGLIGIBLE = 0.01  # a stage's share of the modelled cycles, below which it is left as it starts
_SHARPNESS = 2  # how strongly starts favour what the model likes
_HOPELESS = 6.0  # times the centre's modelled cycles


class NestSketch:
    def __init__(self, mod: tvm.IRModule, cpu: Cpu) -> None:
        self._mod, self._cpu = mod, cpu

    def read(self, trace: Trace) -> NestPlan:
        return nest_plan_of(trace) or ()

    def replay(self, plan: NestPlan, postprocs: Sequence[object], seed: int) -> Schedule:
        return noted(self._mod, plan, self._cpu)

    def valid_locations(self, plan: NestPlan) -> dict[int, tuple[int, ...]]:
        return {}


class NestSubspace(Subspace):
    def __init__(self, nest: Nest, cpu: Cpu) -> None:
        self._stages = options_of(nest, cpu)
        super().__init__([], tuple(options.default for options in self._stages))
        cycles = self._cycles(self.example)
        ranked = sorted(range(len(cycles)), key=lambda index: -cycles[index])
        self._heavy = [index for index in ranked if cycles[index] >= _NEGLIGIBLE * sum(cycles)]
        self._has_begun = False

    def fitted(self, rng: np.random.Generator) -> NestPlan:
        """The default at first. Then each stage has one of its favourites, or a point near that."""
        plan, has_begun, self._has_begun = list(self.example), self._has_begun, True
        for index in self._heavy if has_begun else ():
            options = self._stages[index]
            odds = np.array([options.cost.cycles(x) ** -_SHARPNESS for x in options.favourites])
            plan[index] = options.favourites[rng.choice(len(odds), p=odds / odds.sum())]
            for _ in range(rng.integers(3)):
                near = options.neighbours(plan[index], 1) or [plan[index]]
                plan[index] = near[rng.integers(len(near))]
        return tuple(plan)

    def like(self, stored: Sequence[Any]) -> NestPlan:
        """Another kernel's arrangements, where they are valid here."""
        return nest_plan_from(stored, self._stages)

    def moves(
        self, values: NestPlan, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[NestPlan]:
        """The stages take turns, each with the moves first that the model likes."""
        by_stage = []
        for index in self._heavy:
            options, own = self._stages[index], values[index]
            near = sorted(options.neighbours(own, stride), key=options.cost.cycles)
            near = [
                x for x in near if options.cost.cycles(x) < _HOPELESS * options.cost.cycles(own)
            ]
            by_stage.append([(*values[:index], x, *values[index + 1 :]) for x in near])
        return filter(None, itertools.chain(*itertools.zip_longest(*by_stage)))

    def combined(self, base: NestPlan, first: NestPlan, second: NestPlan) -> NestPlan:
        plan = []
        for options, old, one, other in zip(self._stages, base, first, second, strict=True):
            fields = zip(old, one, other, strict=True)
            both = Arrangement._make(new if new != was else kept for was, new, kept in fields)
            plan.append(both if options.is_valid(both) else other)
        return tuple(plan)

    def efficiency(self, values: NestPlan) -> float:
        """The model is too rough to rule a move out, so it only tilts the ranking."""
        return 0.5 * min(sum(self._cycles(self.example)) / sum(self._cycles(values)), 1.0)

    def could_unroll_less(self, values: NestPlan) -> bool:
        return False  # the moves themselves keep the code small

    def basin(self, values: NestPlan) -> Hashable:
        return tuple((values[index].order, values[index].lanes) for index in self._heavy[:2])

    def describe(self, old: NestPlan, new: NestPlan) -> list[str]:
        stages = zip(self._stages, old, new, strict=True)
        return [text for options, *both in stages for text in words.changes(options.stage, *both)]

    def kinds(self, old: NestPlan, new: NestPlan) -> list[str]:
        return [
            f"{name}: {directions(a.tile, b.tile) if name == 'tile' else after}"
            for a, b in zip(old, new, strict=True)
            for name, before, after in zip(a._fields, a, b, strict=True)
            if before != after
        ]

    def _cycles(self, plan: NestPlan) -> list[float]:
        return [x.cost.cycles(own) for x, own in zip(self._stages, plan, strict=True)]
