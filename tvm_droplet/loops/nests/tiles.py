"""The loops over a stage's tiles, whose bounds follow from its constraints."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tvm import tirx

from ..code import Code, index
from .affine import Loop, expression, key
from .inequalities import ONE, Linear, unknowns
from .stages import Stage


class Span(NamedTuple):
    """The values of a loop in one tile."""

    start: tirx.Expr
    size: int = 1


#: By the key of each loop that is open.
Spans = Mapping[Hashable, Span]


class TileLoop:
    """Tiles lie on a grid from the start of the loop's range. A short last one has its own code."""

    def __init__(self, code: Code, stage: Stage, loop: Loop, size: int, around: Spans) -> None:
        self._code, self._stage, self._key, self._around = code, stage, key(loop), around
        self._least, most = stage.ranges[self._key] or (0, 0)
        self._size, (self._whole, self._rest) = size, divmod(most - self._least + 1, size)
        self._own = [form for form in stage.constraints if self._key in form]

    def tiles(self) -> Iterator[Span]:
        """Those that may have a step which runs."""
        yield from self._between(*self._touched())
        yield from self._last()

    def shared_tiles(self, cores: int) -> Iterator[Span]:
        """The same among the cores. Where tiles differ in their work, the cores take turns."""
        count = self._whole + bool(self._rest)
        first, end = self._touched()
        with shared_steps(self._code, count, cores, by_turns=bool(self._own)) as number:
            if self._whole:
                with self._code.when(tirx.all(number >= index(first), number < index(end))):
                    yield self._tile(number)
            if self._rest:
                with self._code.when(tirx.EQ(number, index(self._whole))):
                    yield from self._last()

    def tiles_by_cut(self, cutting: Sequence[Linear]) -> Iterator[tuple[Span, bool]]:
        """As `tiles`, each with whether one of these constraints may cut through it."""
        (first, end), (lows, highs) = self._touched(), self._bounds(cutting, for_all=True)
        size, least = index(self._size), index(self._least)
        inner, after = first, end
        if lows:
            wanted = (functools.reduce(tirx.max, lows) - least + size - 1) // size
            inner = self._code.held(tirx.max(tirx.min(wanted, index(end)), index(first)))
            yield from ((span, True) for span in self._between(first, inner))
        if highs:
            wanted = (functools.reduce(tirx.min, highs) + 1 - least) // size
            after = self._code.held(tirx.max(tirx.min(wanted, index(end)), index(inner)))
        yield from ((span, False) for span in self._between(inner, after))
        if highs:
            yield from ((span, True) for span in self._between(after, end))
        yield from ((span, bool(cutting)) for span in self._last())

    def _touched(self) -> tuple[int | tirx.Expr, int | tirx.Expr]:
        """The first whole tile that may have a step, and the one after the last."""
        (lows, highs), size = self._bounds(self._own, for_all=False), index(self._size)
        first: int | tirx.Expr = 0
        end: int | tirx.Expr = self._whole
        if lows:
            wanted = (functools.reduce(tirx.max, lows) - index(self._least)) // size
            first = self._code.held(tirx.max(tirx.min(wanted, index(end)), index(0)))
        if highs:
            wanted = (functools.reduce(tirx.min, highs) - index(self._least)) // size + 1
            end = self._code.held(tirx.max(tirx.min(wanted, index(end)), index(first)))
        return first, end

    def _between(self, first: int | tirx.Expr, end: int | tirx.Expr) -> Iterator[Span]:
        if self._whole:
            with self._code.loop(end - first) as step:
                yield self._tile(step + first)

    def _last(self) -> Iterator[Span]:
        if self._rest:
            start = index(self._least + self._whole * self._size)
            reached = [high >= start for high in self._bounds(self._own, for_all=False)[1]]
            with self._code.when(tirx.all(*reached) if reached else True):
                yield Span(start, self._rest)

    def _tile(self, number: tirx.Expr) -> Span:
        return Span(number * index(self._size) + index(self._least), self._size)

    def _bounds(
        self, forms: Sequence[Linear], *, for_all: bool
    ) -> tuple[list[tirx.Expr], list[tirx.Expr]]:
        """The least and the greatest values at which they hold for any steps of the other loops,
        or for all."""
        lows, highs = [], []
        for form in forms:
            others = [x for x in unknowns(form) if x != self._key]
            if any(x not in self._around and not self._stage.ranges[x] for x in others):
                continue  # a loop further in will see to it
            ends = {x: self._end(x, is_high=(form[x] > 0) != for_all) for x in others}
            rest = expression({x: form[x] for x in (*others, ONE) if x in form}, ends)
            if (factor := form[self._key]) > 0:
                lows.append(index(0) - rest // index(factor))
            else:
                highs.append(rest // index(-factor))
        return lows, highs

    def _end(self, other: Hashable, *, is_high: bool) -> tirx.Expr:
        if other in self._around:
            start, size = self._around[other]
            return start + index(size - 1) if is_high else start
        return index((self._stage.ranges[other] or (0, 0))[is_high])


@contextlib.contextmanager
def shared_steps(code: Code, count: int, cores: int, *, by_turns: bool) -> Iterator[tirx.Expr]:
    """So many steps in parallel. The cores get runs of them, or take them by turns."""
    if not by_turns:
        with code.jobs(count) as (step,):
            yield step
        return
    with (
        code.jobs(cores) as (core,),
        code.loop(-(-count // cores)) as turn,
        code.when(turn * cores + core < index(count)),
    ):
        yield turn * cores + core
