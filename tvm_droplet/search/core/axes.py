"""The kinds of coordinate in a schedule. Each knows its own moves."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Factors = tuple[int, ...]
Values = tuple[Any, ...]  # one for each axis
Features = dict[Hashable, float]  # a place in a space in which near points take similar times

INLINE, ROOT = -2, -1
_REACH = 8  # how many loops further in a block may move in one step


def with_factor_moved(factors: Factors, factor: int, giver: int, taker: int) -> Factors:
    moved = list(factors)
    moved[giver] //= factor
    moved[taker] *= factor
    return tuple(moved)


@functools.lru_cache(maxsize=4096)
def divisors(number: int) -> Factors:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*low, *(number // d for d in low)}))


@functools.lru_cache(maxsize=4096)
def prime_factors(number: int) -> Factors:
    return () if number == 1 else (least := divisors(number)[1], *prime_factors(number // least))


@dataclass(frozen=True)
class Tile:
    """The factors of a loop's extent, outermost first."""

    levels: int
    innermost_limit: float = math.inf
    # A partitioned tile: the factors from this level on must multiply to a multiple of this.
    partition: tuple[int, int] = (0, 1)

    def is_valid(self, factors: Factors) -> bool:
        level, multiple = self.partition
        return factors[-1] <= self.innermost_limit and math.prod(factors[level:]) % multiple == 0

    def moves(self, factors: Factors, stride: int) -> Iterator[Factors]:
        if min(factors) < 1 or self.levels < 2:  # a loop whose extent is not known
            return
        resized = (self.resized(factors, level, stride) for level in range(self.levels - 1, 0, -1))
        shifted = self._shifted(factors, stride)
        yield from filter(self.is_valid, itertools.chain(*resized, shifted))

    def resized(self, factors: Factors, level: int, stride: int) -> Iterator[Factors]:
        """Step one level through the divisors, or double or halve it, and refit the others."""
        room = math.prod(factors[: level + 1])
        options, now = divisors(room), factors[level]
        at = options.index(now)
        steps = [options[i] for i in (at + stride, at - stride) if 0 <= i < len(options)]
        for size in dict.fromkeys([*steps, now << stride, now >> stride]):
            if size in options:
                yield (*self.refit(factors[:level], room // size), size, *factors[level + 1 :])

    def features(self, factors: Factors) -> Features:
        # Vectors are powers of two, so it matters how often two divides the innermost factor.
        return dict(enumerate(math.log2(abs(n)) for n in (*factors, factors[-1] & -factors[-1])))

    @staticmethod
    def refit(factors: Factors, extent: int, innermost_limit: float = math.inf) -> Factors:
        """The factorisation of `extent` nearest to `factors`; the outermost takes the rest."""
        inner: list[int] = []
        for wanted in reversed(factors[1:]):
            allowed = [d for d in divisors(extent) if inner or d <= innermost_limit]
            inner.append(min((abs(math.log(d / wanted)), d) for d in allowed)[1])
            extent //= inner[-1]
        return (extent, *reversed(inner))

    def _shifted(self, factors: Factors, stride: int) -> Iterator[Factors]:
        """Hand `stride` prime factors, or at stride 1 all of them, from one level to another."""
        for giver, taker in itertools.permutations(range(self.levels), 2):
            for part in divisors(factors[giver])[1:]:
                if len(prime_factors(part)) == stride or (stride == 1 and part == factors[giver]):
                    yield with_factor_moved(factors, part, giver, taker)


@dataclass(frozen=True)
class Choice:
    """A categorical decision. Its value is the index of an option."""

    possible: tuple[int, ...]  # the indices whose probability is not zero

    def moves(self, index: int, stride: int) -> Iterator[int]:
        # Options need not be ordered, and they are few: all are neighbours.
        if stride == 1:
            yield from sorted(set(self.possible) - {index}, key=lambda other: abs(other - index))

    def features(self, index: int) -> Features:
        return {"index": index}


@dataclass(frozen=True)
class Location:
    """Where a block is computed: `INLINE`, `ROOT`, or under a loop of its consumer."""

    def moves(self, location: int, stride: int) -> Iterator[int]:
        # Not every loop is valid, and TVM then takes the next one out. So all near ones are tried.
        if stride == 1:
            yield from (other for other in range(INLINE, location + _REACH) if other != location)

    def features(self, location: int) -> Features:
        return {location: 1.0, "depth": location / 2}


def single_moves(axes: Sequence[Any], values: Values, stride: int) -> Iterator[Values]:
    """Change one axis."""
    for index, axis in enumerate(axes):
        for other in axis.moves(values[index], stride):
            yield (*values[:index], other, *values[index + 1 :])


def inner_moves(axes: Sequence[Any], values: Values) -> Iterator[Values]:
    """The innermost tiles decide most, and single steps from them often lose before they gain."""
    near: list[tuple[int, Factors]] = []
    for i, (axis, old) in enumerate(zip(axes, values, strict=True)):
        if isinstance(axis, Tile) and axis.levels > 1 and min(old) > 0:
            extent = math.prod(old)
            leaps = ((*axis.refit(old[:-1], extent // size), size) for size in divisors(extent))
            yield from ((*values[:i], x, *values[i + 1 :]) for x in leaps if axis.is_valid(x))
            near += ((i, x) for x in axis.resized(old, axis.levels - 1, 1) if axis.is_valid(x))
    for (i, grown), (j, shrunk) in itertools.permutations(near, 2):
        if i != j and grown[-1] > values[i][-1] and shrunk[-1] < values[j][-1]:
            yield tuple({i: grown, j: shrunk}.get(at, old) for at, old in enumerate(values))
