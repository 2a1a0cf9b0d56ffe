"""The arrangements that a stage may have: the best by the model, and the neighbours of any."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from ...cpu.cpu import Cpu
from .affine import Loop, key, linear
from .arrangement import NO_LANES, Arrangement, Rules, arrangements_from
from .cost import StageCost
from .dependences import Kind
from .inequalities import unknowns
from .stages import Nest, Ordered, Part, Stage, stages_in

NestPlan = tuple[Arrangement, ...]  # one for each stage
_Filter = Callable[[Arrangement], bool]

_MOST_PERMUTED = 4  # of a stage's innermost loops; an outer one may also move in among them
_ROWS, _VECTORS = (1, 2, 3, 4, 5, 6, 8, 12), (1, 2, 3, 4, 6, 8)
_MOST_STATEMENTS = 64  # in a tile, whose code may be written a dozen times
_REFINED = 8  # of the best orders and lanes


class StageOptions:
    def __init__(self, stage: Stage, cpu: Cpu, *, may_share: bool) -> None:
        """Where a stage's results are its later inputs, it may magnify any change in rounding."""
        self._feeds_back = bool(stage.outer) or any(x.kind is Kind.FLOW for x in stage.dependences)
        self.stage, self.rules = stage, Rules(stage)
        self.cost, self._may_share = StageCost(self.rules, cpu), may_share and cpu.cores > 1

    @functools.cached_property
    def default(self) -> Arrangement:
        """Nothing will have tried it, so it rounds as the kernel does where that may matter."""
        best = self.favourites[0]
        if not (self._feeds_back and self.rules.reorders_sums(best)):
            return best
        return self._best(lambda plan: self.is_valid(plan) and not self.rules.reorders_sums(plan))[
            0
        ]

    @functools.cached_property
    def favourites(self) -> list[Arrangement]:
        """One for each of the best orders and lanes, the cheapest first."""
        return self._best(self.is_valid)

    def _best(self, admits: _Filter) -> list[Arrangement]:
        count, cycles = len(self.stage.loops), self.cost.cycles
        guesses = (self._guesses(order, at) for order in self._orders() for at in range(-1, count))
        rough = (min(filter(admits, own), key=cycles, default=None) for own in guesses)
        best = sorted(filter(None, rough), key=cycles)[:_REFINED]
        as_written = Arrangement(tuple(range(count)), (1,) * count)
        return sorted(
            dict.fromkeys([*(self._refined(x, admits) for x in best), as_written]), key=cycles
        )

    def is_valid(self, plan: Arrangement) -> bool:
        is_small = self.cost.statements(plan) <= max(_MOST_STATEMENTS, len(self.stage.statements))
        return is_small and (self._may_share or not plan.is_shared) and self.rules.allows(plan)

    def fits(self, plan: Arrangement) -> bool:
        """For one that comes from a file."""
        loops = list(range(len(self.stage.loops)))
        is_whole = sorted(plan.order) == loops and len(plan.tile) == len(loops)
        is_whole = is_whole and plan.lanes in (NO_LANES, *loops)
        sizes = zip(plan.tile, self.cost.steps, strict=False)
        return (
            is_whole
            and all(1 <= size <= steps for size, steps in sizes)
            and self.rules.allows(plan)
        )

    def neighbours(self, plan: Arrangement, stride: int) -> list[Arrangement]:
        others = self.favourites[2 * (stride - 1) : 2 * stride + 1]
        moved = [*self._resized(plan, stride), *(self._switched(plan) if stride == 1 else ())]
        moved += self._reordered(plan) if stride == 1 else ()
        return [x for x in dict.fromkeys(moved + others) if x != plan and self.is_valid(x)]

    def _orders(self) -> list[tuple[int, ...]]:
        loops = tuple(range(len(self.stage.loops)))
        outer, inner = loops[:-_MOST_PERMUTED], loops[-_MOST_PERMUTED:]
        orders = [(*outer, *order) for order in itertools.permutations(inner)]
        return orders + [x.order for x in self._reordered(Arrangement(loops, loops)) if outer]

    def _guesses(self, order: tuple[int, ...], lanes: int) -> list[Arrangement]:
        """With a few rows along any one loop."""
        ones = (1,) * len(order)
        if lanes != NO_LANES:
            ones = _with(ones, lanes, self._sizes(lanes, lanes)[:2][-1])
        rows = [_with(ones, at, min(4, self.cost.steps[at])) for at in order if at != lanes]
        plans = [Arrangement(order, tile, lanes) for tile in (ones, *rows)]
        plans += [plan._replace(copies=True) for plan in plans]
        plans += [plan._replace(is_shared=True) for plan in plans if self._may_share]
        return plans

    def _refined(self, plan: Arrangement, admits: _Filter) -> Arrangement:
        """By a descent on the model."""
        while True:
            moves = filter(admits, [*self._resized(plan, 1), *self._switched(plan)])
            if (best := min([plan, *moves], key=self.cost.cycles)) == plan:
                return plan
            plan = best

    def _resized(self, plan: Arrangement, stride: int) -> Iterator[Arrangement]:
        """One size a step up or down, or one up and another down, as registers are limited."""
        up, down = {}, {}
        for at, size in enumerate(plan.tile):
            sizes = self._sizes(at, plan.lanes)
            up[at] = [n for n in sizes if n > size][stride - 1 : stride]
            down[at] = [n for n in reversed(sizes) if n < size][stride - 1 : stride]
            yield from (plan._replace(tile=_with(plan.tile, at, n)) for n in up[at] + down[at])
        for grown, shrunk in itertools.permutations(up, 2):
            for larger, smaller in zip(up[grown], down[shrunk], strict=False):
                yield plan._replace(tile=_with(_with(plan.tile, grown, larger), shrunk, smaller))

    def _switched(self, plan: Arrangement) -> Iterator[Arrangement]:
        yield plan._replace(copies=not plan.copies)
        yield plan._replace(is_shared=not plan.is_shared)

    def _reordered(self, plan: Arrangement) -> Iterator[Arrangement]:
        """Take one loop out and put it in elsewhere."""
        for source, target in itertools.permutations(range(len(plan.order)), 2):
            order = list(plan.order)
            order.insert(target, order.pop(source))
            moved = plan._replace(order=tuple(order))
            yield moved
            if plan.copies or plan.is_shared:  # the new order may allow neither
                yield moved._replace(copies=False, is_shared=False)

    def _sizes(self, loop: int, lanes: int) -> list[int]:
        steps = self.cost.steps[loop]
        if loop != lanes:
            return [rows for rows in _ROWS if rows <= steps]
        return sorted({min(count * self.cost.lanes, steps) for count in _VECTORS})


@functools.lru_cache(32)
def options_of(nest: Nest, cpu: Cpu) -> list[StageOptions]:
    """For each of its stages."""
    inside = {stage for x in nest.parts if is_shared(x, cpu) for stage in stages_in([x])}
    return [StageOptions(stage, cpu, may_share=stage not in inside) for stage in nest.stages]


def nest_plan_from(stored: Sequence[Any] | None, stages: Sequence[StageOptions]) -> NestPlan:
    """From what JSON has made of one. A stage that it does not fit gets its default."""
    plan = arrangements_from(stored or ())
    pairs = itertools.zip_longest(stages, plan[: len(stages)])
    return tuple(own if own and x.fits(own) else x.default for x, own in pairs)


def is_shared(part: Part, cpu: Cpu) -> bool:
    """Whether the cores share a kernel's outermost loop around several stages."""
    if not isinstance(part, Ordered) or part.carries or part.loop.hull is None or cpu.cores < 2:
        return False
    # A masked tile stores old values again, so each step must have its own slice of the results.
    places = [x.place for stage in stages_in(part.parts) for x in stage.statements]
    if not all(any(_follows(at, part.loop) for at in place.indices) for place in places):
        return False
    points = math.fsum(stage.points for stage in stages_in(part.parts))
    return cpu.is_worth_threads(int(points), 1)


def _follows(at: tirx.Expr, loop: Loop) -> bool:
    form = linear(at)
    return form is not None and unknowns(form) == [key(loop)]


def _with(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])
