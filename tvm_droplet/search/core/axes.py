"""The kinds of coordinate in a schedule. Each knows its own moves, and how near two values are."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Factors = tuple[int, ...]
Values = tuple[Any, ...]  # one for each axis

INLINE, ROOT = -2, -1


def with_changes(values: Values, changes: Mapping[int, Any]) -> Values:
    return tuple(changes.get(index, value) for index, value in enumerate(values))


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
    if number == 1:
        return ()
    smallest = divisors(number)[1]
    return (smallest, *prime_factors(number // smallest))


def nearest_divisor(number: int, wanted: float, limit: float = math.inf) -> int:
    allowed = (d for d in divisors(number) if d <= limit)
    return min(allowed, key=lambda d: abs(math.log(d / wanted)))


@dataclass(frozen=True)
class Tile:
    """The factors of a loop's extent, outermost first."""

    name: str = field(compare=False)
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

    @staticmethod
    def refit(factors: Factors, extent: int, innermost_limit: float = math.inf) -> Factors:
        """The factorisation of `extent` nearest to `factors`; the outermost takes the rest."""
        inner: list[int] = []
        for wanted in reversed(factors[1:]):
            inner.append(nearest_divisor(extent, wanted, math.inf if inner else innermost_limit))
            extent //= inner[-1]
        return (extent, *reversed(inner))

    def features(self, factors: Factors) -> list[float]:
        """The size of the tile at each level. The innermost decides most."""
        sizes = itertools.accumulate(math.log2(max(f, 1)) for f in reversed(factors[1:]))
        return [size * (0.3 if depth else 0.7) for depth, size in enumerate(sizes)]

    def describe(self, old: Factors, new: Factors) -> str:
        return f"tile of {self.name}: {'x'.join(map(str, old))} to {'x'.join(map(str, new))}"

    def _shifted(self, factors: Factors, stride: int) -> Iterator[Factors]:
        """Hand `stride` prime factors, or at stride 1 all of them, from one level to another."""
        for giver, taker in itertools.permutations(range(self.levels), 2):
            for part in divisors(factors[giver])[1:]:
                if len(prime_factors(part)) == stride or (stride == 1 and part == factors[giver]):
                    yield with_factor_moved(factors, part, giver, taker)


@dataclass(frozen=True)
class Choice:
    """A categorical decision. Its value is an index into `options`."""

    name: str
    options: tuple[int, ...]
    possible: tuple[int, ...]  # the indices whose probability is not zero

    def moves(self, index: int, stride: int) -> Iterator[int]:
        # Options need not be ordered, and they are few: all are neighbours.
        if stride == 1:
            yield from sorted(set(self.possible) - {index}, key=lambda other: abs(other - index))

    def features(self, index: int) -> list[float]:
        return [0.5 * index]

    def describe(self, old: int, new: int) -> str:
        return f"{self.name}: {self.options[old]} to {self.options[new]}"


@dataclass(frozen=True)
class Location:
    """Where a block is computed: `INLINE`, `ROOT`, or under a loop of its consumer."""

    name: str

    def moves(self, location: int, stride: int, valid: Factors) -> Iterator[int]:
        at = valid.index(location) if location in valid else 0
        steps = [valid[i] for i in (at + stride, at - stride) if 0 <= i < len(valid)]
        ends = [ROOT, INLINE] if stride == 1 else []
        yield from (other for other in dict.fromkeys(steps + ends) if other != location)

    def features(self, location: int) -> list[float]:
        return [0.8 * (location == INLINE), 0.5 * (location == ROOT), 0.15 * max(location, 0)]

    def describe(self, old: int, new: int) -> str:
        old_place, new_place = (
            {INLINE: "inline", ROOT: "root"}.get(at, f"loop {at}") for at in (old, new)
        )
        return f"location of {self.name}: {old_place} to {new_place}"


@dataclass(frozen=True)
class Parallelism:
    """How many jobs the outer loops may be fused into."""

    def moves(self, jobs: int, stride: int) -> Iterator[int]:
        # Loops are fused whole, so a small change would seldom change the kernel.
        factor = 4**stride
        yield from (other for other in (jobs * factor, jobs // factor) if 1 <= other <= 1 << 16)

    def features(self, jobs: int) -> list[float]:
        return [0.1 * math.log2(max(jobs, 1))]

    def describe(self, old: int, new: int) -> str:
        return f"parallel jobs: {old} to {new}"


@dataclass(frozen=True)
class WholeVectors:
    """Whether vectors whose length is no power of two stay in one piece. See `vector_split`."""

    def moves(self, whole: bool, stride: int) -> Iterator[bool]:
        if stride == 1:
            yield not whole

    def features(self, whole: bool) -> list[float]:
        return [1.5 * whole]

    def describe(self, old: bool, new: bool) -> str:
        return "vectors: split to whole" if new else "vectors: whole to split"


Axis = Tile | Choice | Location | Parallelism | WholeVectors
