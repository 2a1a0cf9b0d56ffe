"""Which sizes a part is compiled for: from those that were seen, and from those that it takes.

All of this is a guess, and safe: a library refuses a call that breaks a tie or leaves a range, and
that call is then among those seen.
"""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..runtime.dimensions import Formula, Sizes, evaluate
from ..session.plan import Seen
from ..shapes.settling import as_given

Axis = tuple[str, int]  # of an input
Column = tuple[int, ...]  # an axis' size in each call
_FACTOR, _LARGEST_STEP = 16, 256
_NARROW = 4  # a narrow range starts at this fraction of the least size seen


@dataclass(frozen=True)
class Space:
    shapes: dict[str, tuple[Formula, ...]]
    ranges: dict[str, range]
    #: For each dimension, its sizes in the real calls. The last is the usual one.
    seen: dict[str, Column]

    @property
    def usual(self) -> dict[str, int]:
        return {name: self.seen[name][-1] for name in self.ranges}

    def at(self, sizes: Sizes) -> Seen:
        return {x: tuple(evaluate(n, sizes) for n in shape) for x, shape in self.shapes.items()}

    def fixing(self, names: Collection[str]) -> "Space":
        """With these dimensions at their usual sizes."""
        fixed = {x: range(n, n + 1) for x, n in self.usual.items() if x in names}
        return replace(self, ranges=self.ranges | fixed)

    def narrowed(self) -> "Space":
        """Many models take other ways for the smallest sizes, or for a batch of more than one."""
        ranges = {}
        for name, sizes in self.ranges.items():
            least = min(self.seen[name])
            start = bisect.bisect_left(sizes, min(least, max(least // _NARROW, 2 * _NARROW)))
            ranges[name] = sizes[start:]
        only_one = [name for name, column in self.seen.items() if set(column) == {1}]
        return replace(self, ranges=ranges).fixing(only_one)

    def as_seen(self) -> "Space":
        return self.fixing([name for name, column in self.seen.items() if len(set(column)) == 1])

    def __str__(self) -> str:
        sizes = ((x, n if len(n) > 1 else n[0]) for x, n in self.ranges.items())
        return ", ".join(f"{name}={as_given(size)}" for name, size in sizes)


def space_of(calls: Sequence[Seen], made_up: Sequence[Seen], labels: Mapping[Axis, str]) -> Space:
    """With ranges from the least size in the real `calls` to the largest.

    An axis is a dimension if its size has varied, or if the model has a label for it.
    """
    usual = calls[-1]
    calls, made_up = ([x for x in some if _is_like(x, usual)] for some in (calls, made_up))
    axes = [(name, axis) for name, shape in usual.items() for axis in range(len(shape))]
    columns = {(x, axis): tuple(call[x][axis] for call in (*calls, *made_up)) for x, axis in axes}
    formulas: dict[Axis, Formula] = {}
    bases: dict[str, Column] = {}
    # The smaller ones first, so that the others are found as their multiples and sums.
    for place in sorted(axes, key=lambda place: (sum(columns[place]), place not in labels)):
        column = columns[place]
        twins = (x for x in formulas if columns[x] == column and _may_tie(x, place, column, labels))
        if place not in labels and len(set(column)) == 1:
            formulas[place] = column[0]
        elif twin := next(twins, None):
            formulas[place] = formulas[twin]
        elif formula := _relation(column, bases):
            formulas[place] = formula
        else:
            formulas[place] = name = _new_name(labels.get(place), place, [*bases, *usual])
            bases[name] = column
    seen = {name: column[: len(calls)] for name, column in bases.items()}
    return Space(
        {x: tuple(formulas[x, axis] for axis in range(len(shape))) for x, shape in usual.items()},
        {name: range(min(column), max(column) + 1) for name, column in seen.items()},
        seen,
    )


def widened(
    space: Space, growth: float, runs: Callable[[Seen], bool], given: Mapping[Axis, range]
) -> Space:
    """From 1 to several times the sizes seen, or as `given`, as far as the model `runs` there.

    A call at the end of one range should not have more than `growth` times the usual work.
    """
    point, wanted = space.usual, {}
    affordable = growth * math.prod(max(size, 1) for size in point.values())
    factor = _FACTOR ** (2 / max(len(point), 2))  # the check also takes several large sizes at once

    def runs_with(name: str, size: int) -> bool:
        shapes = space.at(point | {name: size})
        return min(itertools.chain(*shapes.values())) >= 0 and runs(shapes)

    for name, seen in space.seen.items():
        own = [x for (key, axis), x in given.items() if space.shapes[key][axis] == name]
        if own and all(size in own[0] for size in seen):
            wanted[name] = own[0]
        elif step := _step_of(seen, partial(runs_with, name)):
            largest = max(*seen, 2)
            most = max(2 ** round(math.log2(min(largest * factor, affordable))), 2 * largest)
            wanted[name] = range(min(step, *seen), max([most, *(x[-1] for x in own)]) + 1, step)
        else:
            wanted[name] = space.ranges[name]
    # As a library is checked: at all lower ends together, and from there at each upper end.
    for name, sizes in wanted.items():
        point[name] = _furthest(
            sizes[: sizes.index(min(space.seen[name])) + 1][::-1], name, runs_with
        )
    ranges = {}
    for name, sizes in wanted.items():
        most = _furthest(sizes[sizes.index(max(space.seen[name])) :], name, runs_with)
        ranges[name] = range(point[name], most + 1, sizes.step)
    return replace(space, ranges=ranges)


def _step_of(seen: Column, runs: Callable[[int], bool]) -> int | None:
    """The least by which the size can change. A U-Net, for one, takes only multiples of 32."""
    size, common = seen[-1], math.gcd(*seen)
    # From 0, only one step is tried, or a size that cannot change would cost hundreds of runs.
    for step in (n for n in range(1, _LARGEST_STEP + 1) if (common or 1) % n == 0):
        if runs(size + step) or (size - step > 1 and runs(size - step)):
            return step
    return None


def _furthest(sizes: range, name: str, runs_with: Callable[[str, int], bool]) -> int:
    """The last of these that runs. The first is known to."""
    if len(sizes) == 1 or runs_with(name, sizes[-1]):
        return sizes[-1]
    failing = bisect.bisect_left(
        sizes, True, 1, len(sizes) - 1, key=lambda n: not runs_with(name, n)
    )
    return sizes[failing - 1]


def _is_like(call: Seen, usual: Seen) -> bool:
    return all(name in call and len(call[name]) == len(shape) for name, shape in usual.items())


def _may_tie(a: Axis, b: Axis, column: Column, labels: Mapping[Axis, str]) -> bool:
    """Equal sizes that have never varied may be so by chance, as an image's height and width."""
    if len(set(column)) > 1:
        return True
    return a in labels and (a[1] == b[1] or labels[a] == labels[b] != "")


def _relation(column: Column, bases: Mapping[str, Column]) -> Formula | None:
    """A sum of two dimensions, or a multiple of one and a number, which every call bears out."""
    if len(set(column)) == 1:
        return None
    for (a, first), (b, second) in itertools.combinations(bases.items(), 2):
        if all(n == x + y for n, x, y in zip(column, first, second, strict=True)):
            return "+", a, b
    for name, base in bases.items():
        if max(base) == min(base):
            continue
        factor = (max(column) - min(column)) // (max(base) - min(base))
        rests = {n - factor * x for n, x in zip(column, base, strict=True)}
        # Some line runs through any two points.
        is_sure = len(set(base)) > 2 or factor == 1 or rests == {0}
        if factor > 0 and len(rests) == 1 and is_sure:
            return "+", ("*", name, factor), rests.pop()
    return None


def _new_name(label: str | None, place: Axis, taken: Collection[str]) -> str:
    """A plain word, so that a formula with it can be written as text."""
    stem = re.sub(r"\W+", "_", label or "", flags=re.ASCII).strip("_")
    stem = stem if stem[:1].isalpha() else f"axis{place[1]}"
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)
