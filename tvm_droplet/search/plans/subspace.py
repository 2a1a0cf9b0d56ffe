"""A kernel's plans, as one subspace of the search."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...cpu.cpu import Cpu
from ...loops.plans.cost import StageCost, cycles_by_stage, is_nested
from ...loops.plans.options import StageOptions
from ...loops.plans.plan import IN_JOBS, IN_PASSES, INLINE, Plan, Tiling
from ...loops.plans.refit import refitted_plan
from ...loops.plans.stages import Stage
from ..subspace import Subspace
from . import moves, words
from .starts import draw_plan

_DRAWS, _FAVOURITES = 3, 4
_MOST_POLISHING, _WORTH_POLISHING = 2, 0.9  # steps by the model alone, and what each must leave
_DISLIKED = 0.8  # of the centre's modelled speed
_NEGLIGIBLE = 0.02  # a stage's share of the modelled cycles, below which only its place changes


class PlanSubspace(Subspace):
    def __init__(self, stages: Sequence[Stage], cpu: Cpu, can_partition: bool) -> None:
        super().__init__([], ())
        self._costs = [StageCost(stage, cpu) for stage in stages]
        self.modelled = self._stages = [StageOptions(c, can_partition) for c in self._costs]
        self._heaviest = max(range(len(stages)), key=lambda index: stages[index].nest.iterations)
        self._can_partition = can_partition
        self._cycles = functools.lru_cache(4096)(functools.partial(cycles_by_stage, self._costs))

    def fitted(self, rng: np.random.Generator) -> Plan:
        plan = min(
            (self.settled(draw_plan(self._stages, rng)) for _ in range(_DRAWS)), key=self._total
        )
        # No draw would hit on the blocking that large operands need, but the model can find it.
        for _ in range(rng.integers(_MOST_POLISHING + 1)):
            blockings = itertools.chain(*self._moves(plan, 1, tiles=False))
            best = min(blockings, key=self._total, default=plan)
            if self._total(best) > _WORTH_POLISHING * self._total(plan):
                break
            plan = best
        return plan

    @functools.cached_property
    def favourites(self) -> list[Plan]:
        """The model's, the best first."""
        rng = np.random.default_rng(0)
        return sorted(dict.fromkeys(self.fitted(rng) for _ in range(_FAVOURITES)), key=self._total)

    @property
    def favourite(self) -> Plan:
        return self.favourites[0]

    def moves(
        self, values: Plan, stride: int, locations: Mapping[int, tuple[int, ...]]
    ) -> Iterator[Plan]:
        """The kinds of move take turns. One that the model dislikes counts as a longer stride."""
        limit = self._total(values) / _DISLIKED
        kinds = [
            [p for p in kind if self._total(p) <= limit] for kind in self._moves(values, stride)
        ]
        for kind in self._moves(values, stride - 1) if stride > 1 else ():
            kinds.append([plan for plan in kind if self._total(plan) > limit])
        ranked = (sorted(kind, key=lambda plan: -round(self.efficiency(plan), 2)) for kind in kinds)
        return filter(None, dict.fromkeys(itertools.chain(*itertools.zip_longest(*ranked))))

    def with_tile(self, sizes: Sequence[int]) -> Plan:
        """The favourite, with a tile near these sizes in its heaviest stage. The last are lanes."""
        plan, options = list(self.favourite), self._stages[self._heaviest]
        if options.spatial and (vector := options.spatial[-1]) in options.vectors:
            tile = [1] * len(options.extents)
            for axis, size in zip(reversed(options.spatial), reversed(sizes), strict=False):
                allowed = options.sizes(axis, axis == vector)
                tile[axis] = min(allowed, key=lambda n: abs(math.log(n / size)))
            plan[self._heaviest] = options.with_tile(plan[self._heaviest], vector, tuple(tile))
        return self.settled(tuple(plan))

    def like(self, plan: Plan) -> Plan:
        """Another kernel's plan, or only its tile where that has other stages."""
        if fitted := refitted_plan(self._stages, plan):
            return self.settled(fitted)
        tile = max((tiling.tile for tiling in plan), key=math.prod)
        return self.with_tile([size for size in tile if size > 1])

    def combined(self, base: Plan, first: Plan, second: Plan) -> Plan:
        merged = []
        for old, one, other in zip(base, first, second, strict=True):
            changes: dict[str, Any] = {
                k: new for k, was, new in zip(old._fields, old, one, strict=True) if new != was
            }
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
        return self._total(self.favourite) / self._total(values)

    def could_unroll_less(self, values: Plan) -> bool:
        return False  # the moves themselves keep the code small

    def basin(self, values: Plan) -> Hashable:
        return values[self._heaviest].vector, values[self._heaviest].tile

    def describe(self, old: Plan, new: Plan) -> list[str]:
        stages = zip(self._stages, old, new, strict=True)
        return [text for options, *both in stages for text in words.changes(options.nest, *both)]

    def kinds(self, old: Plan, new: Plan) -> list[str]:
        return [
            kind if index == self._heaviest else f"lighter {kind}"
            for index, (options, *both) in enumerate(zip(self._stages, old, new, strict=True))
            for kind in words.kinds(options.nest, *both)
        ]

    def _total(self, plan: Plan) -> float:
        return sum(self._cycles(plan))

    def _moves(self, plan: Plan, stride: int, *, tiles: bool = True) -> Iterator[list[Plan]]:
        """By kind, and those of the costliest stage first."""
        cycles, course = self._cycles(plan), self._course(plan)
        for index in sorted(range(len(plan)), key=lambda index: -cycles[index]):
            options, tiling = self._stages[index], plan[index]
            kinds = [self._place_moves(plan, index)] if stride == 1 else []
            if tiling.place != INLINE and cycles[index] >= _NEGLIGIBLE * sum(cycles):
                makers = [moves.tile_moves] if tiles else []
                if not is_nested(self._costs, plan, index):
                    makers.append(moves.job_moves)
                makers += [moves.order_moves, moves.reduction_moves, moves.copy_moves]
                kinds += [make(options, tiling, stride) for make in makers]
            for kind in kinds:
                moved = (self.settled((*plan[:index], new, *plan[index + 1 :])) for new in kind)
                yield list({k: p for p in moved if (k := self._course(p)) != course}.values())

    def _course(self, plan: Plan) -> Hashable:
        """What a plan does. Other jobs or loops may well take the same steps in the same order."""
        course: list[Hashable] = []
        for index, (cost, tiling) in enumerate(zip(self._costs, plan, strict=True)):
            producers = (
                plan[i] for i, c in enumerate(self._costs) if index in dict(c.stage.readers)
            )
            if {IN_JOBS, IN_PASSES} & {*tiling.copies, *(producer.place for producer in producers)}:
                course.append(tiling)  # something is made for each job
                continue
            runs = itertools.groupby(cost.traffic.loops(tiling), key=lambda loop: loop[0])
            steps = tuple((axis, math.prod(count for _, count in run)) for axis, run in runs)
            course += [tiling._replace(jobs=(), order=()), steps, round(cost.balance(tiling), 1)]
        return tuple(course)

    def _place_moves(self, plan: Plan, index: int) -> Iterator[Tiling]:
        options, tiling = self._stages[index], plan[index]
        if self._branches(plan, index):
            yield tiling._replace(peel=not tiling.peel)
        if options.stage.readers and not options.stage.is_output:
            reader = options.stage.readers[0][0]
            inside = moves.places(self._stages[reader], plan[reader])
            for place in inside if options.nest.reduced else [INLINE, *inside]:
                yield tiling._replace(place=place)

    def _branches(self, plan: Plan, index: int) -> bool:
        """Whether a stage tests for borders, itself or in a block that is inlined into it."""
        return (
            self._can_partition
            and plan[index].place != INLINE
            and any(
                options.nest.branches
                for other, options in enumerate(self._stages)
                if other == index
                or (plan[other].place == INLINE and index in dict(options.stage.readers))
            )
        )
