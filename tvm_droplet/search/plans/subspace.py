"""A kernel's plans, as one subspace of the search."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...schedules.plans.cost import StageCost, cycles_by_stage, is_nested
from ...schedules.plans.plan import BESIDE, INLINE, WHOLE, Plan, Tiling
from ...schedules.plans.stages import Stage
from ...schedules.registers import VectorUnit
from ..subspace import Subspace
from . import moves
from .options import StageOptions
from .starts import draw_plan

_DRAWS, _FAVOURITE_DRAWS = 3, 4
_NEGLIGIBLE = 0.02  # a stage's share of the modelled cycles, below which only its place changes


class PlanSubspace(Subspace):
    def __init__(self, stages: Sequence[Stage], unit: VectorUnit, can_partition: bool) -> None:
        super().__init__([], ())
        self._costs = [StageCost(stage, unit) for stage in stages]
        self.modelled = self._stages = [StageOptions(c, can_partition) for c in self._costs]
        self._can_partition = can_partition
        self._cycles = functools.lru_cache(4096)(functools.partial(cycles_by_stage, self._costs))

    def fitted(self, rng: np.random.Generator) -> Plan:
        plans = [self.settled(draw_plan(self._stages, rng)) for _ in range(_DRAWS)]
        return min(plans, key=lambda plan: sum(self._cycles(plan)))

    @functools.cached_property
    def favourite(self) -> Plan:
        """The model's."""
        rng = np.random.default_rng(0)
        plans = [self.fitted(rng) for _ in range(_FAVOURITE_DRAWS)]
        return min(plans, key=lambda plan: sum(self._cycles(plan)))

    def moves(
        self, values: Plan, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Plan]:
        """The kinds of move take turns, so that a batch tries several."""
        cycles = self._cycles(values)
        kinds = [
            [self.settled((*values[:index], tiling, *values[index + 1 :])) for tiling in kind]
            for index in sorted(range(len(values)), key=lambda index: -cycles[index])
            for kind in self._kinds(values, index, stride, cycles[index] / sum(cycles))
        ]
        for kind in kinds:
            kind.sort(key=lambda plan: -round(self.efficiency(plan), 2))
        turns = itertools.chain(*itertools.zip_longest(*kinds))
        return (plan for plan in dict.fromkeys(turns) if plan and plan != values)

    def combined(self, base: Plan, first: Plan, second: Plan) -> Plan:
        merged = []
        for old, one, other in zip(base, first, second, strict=True):
            changes = {k: new for k, was, new in zip(old._fields, old, one, strict=True) if new != was}
            if "vector" in changes or old.vector != other.vector:
                changes |= {"vector": one.vector, "tile": one.tile, "copies": one.copies}
            merged.append(other._replace(**changes))
        return self.settled(tuple(merged))

    def settled(self, values: Plan) -> Plan:
        """One spelling for the plans that make the same schedule."""
        plan = list(values)
        for index, (options, tiling) in enumerate(zip(self._stages, values, strict=True)):
            jobs = list(tiling.jobs)
            for axis in [*options.spatial, *options.reduced[:1]]:
                allowed = options.jobs(tiling, axis)
                jobs[axis] = min(allowed, key=lambda n: abs(math.log(n / tiling.jobs[axis])))
                if axis in options.reduced and is_nested(self._costs, values, index):
                    jobs[axis] = 1
            plan[index] = tiling._replace(
                jobs=tuple(jobs), peel=tiling.peel and self._branches(values, index)
            )
        return tuple(plan)

    def efficiency(self, values: Plan) -> float:
        return sum(self._cycles(self.favourite)) / sum(self._cycles(values))

    def features(self, values: Plan) -> list[float]:
        cycles = [cost.ideal_cycles for cost in self._costs]
        return [
            feature * (1 if weight > 0.1 * max(cycles) or position < 3 else 0.3)
            for options, tiling, weight in zip(self._stages, values, cycles, strict=True)
            for position, feature in enumerate(_features(options, tiling))
        ]

    def could_unroll_less(self, values: Plan) -> bool:
        return False  # the moves themselves keep the code small

    def basin(self, values: Plan) -> tuple[Any, ...]:
        heaviest = max(range(len(values)), key=lambda index: self._costs[index].ideal_cycles)
        return values[heaviest].vector, values[heaviest].tile

    def describe(self, old: Plan, new: Plan) -> list[str]:
        return [
            f"{name.replace('_', ' ')} of {options.nest.name}: "
            f"{_in_words(options, name, before)} to {_in_words(options, name, after)}"
            for options, was, now in zip(self._stages, old, new, strict=True)
            for name, before, after in zip(was._fields, was, now, strict=True)
            if before != after
        ]

    def _kinds(self, plan: Plan, index: int, stride: int, share: float) -> list[Iterator[Tiling]]:
        options, tiling = self._stages[index], plan[index]
        kinds = [self._place_moves(plan, index)] if stride == 1 else []
        if tiling.place == INLINE or share < _NEGLIGIBLE:
            return kinds
        makers = [moves.tile_moves, moves.order_moves, moves.reduction_moves, moves.copy_moves]
        if not is_nested(self._costs, plan, index):
            makers.insert(1, moves.job_moves)
        return kinds + [make(options, tiling, stride) for make in makers]

    def _place_moves(self, plan: Plan, index: int) -> Iterator[Tiling]:
        options, tiling = self._stages[index], plan[index]
        if self._branches(plan, index):
            yield tiling._replace(peel=not tiling.peel)
        if options.stage.readers and not options.stage.is_output:
            reader = options.stage.readers[0][0]
            inside = moves.places(self._stages[reader], plan[reader])
            for place in [INLINE] * (not options.reduced) + inside:
                yield tiling._replace(place=place)

    def _branches(self, plan: Plan, index: int) -> bool:
        """Whether a stage tests for borders, itself or in a block that is inlined into it."""
        return self._can_partition and plan[index].place != INLINE and any(
            options.nest.branches
            for other, options in enumerate(self._stages)
            if other == index
            or (plan[other].place == INLINE and index in dict(options.stage.readers))
        )


def _features(options: StageOptions, tiling: Tiling) -> list[float]:
    found = [1.0 * (tiling.place == INLINE), 0.5 * (tiling.place == BESIDE), 0.2 * tiling.place]
    for axis in options.cost.loops:
        found += [2.0 * (axis == tiling.vector), 0.7 * math.log2(tiling.tile[axis])]
        found += [0.5 * (tiling.jobs[axis] > 1), 0.15 * math.log2(tiling.jobs[axis])]
    found += [0.5 * tiling.order.index(axis) for axis in options.spatial]
    found += [x for place in tiling.copies for x in (0.8 * (place == INLINE), 0.2 * place)]
    found += [0.5 * (tiling.depth == WHOLE), 0.3 * math.log2(min(tiling.depth, options.nest.terms))]
    return [*found, 0.4 * math.log2(tiling.unroll), 0.5 * tiling.peel, 0.4 * tiling.unroll_stores]


def _in_words(options: StageOptions, name: str, value: Any) -> str:
    names = [axis.var.name.removeprefix("v_") for axis in options.nest.block.iter_vars]
    if name in ("tile", "jobs"):
        axes = [i for i in options.cost.loops if i in options.spatial or value[i] > 1]
        return "x".join(str(value[axis]) for axis in axes)
    if name in ("vector", "order"):
        return " ".join(names[axis] for axis in (value if name == "order" else [value]))
    if name in ("place", "copies"):
        words = {INLINE: "inline" if name == "place" else "none", BESIDE: "beside"}
        return "/".join(words.get(p, f"level {p}") for p in (value if name == "copies" else [value]))
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else "all" if value == WHOLE else str(value)
