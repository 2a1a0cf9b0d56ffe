"""Evaluate conditions at every combination of sizes in the ranges."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...errors import InputError
from ...runtime.dimensions import Formula, Sizes, evaluate
from .conditions import OPERATORS, Condition, size_name

#: The sizes of each dimension, by name.
Box = Mapping[str, range]

_MOST_AT_ONCE = 1 << 22  # combinations, at 8 bytes for each part of a formula
_MOST_IN_ALL = 1 << 30  # which take some seconds
_WIDEST_STEP = 256  # of a suggested range, in the user's steps


class Grid:
    def __init__(self, shapes: Mapping[str, Sequence[Formula]]) -> None:
        """`shapes` are the inputs', as formulas of the dimensions."""
        self._formulas = {
            size_name(name, axis): formula
            for name, shape in shapes.items()
            for axis, formula in enumerate(shape)
        }

    def name_of(self, dimension: str) -> str:
        """As the user knows it. The exporter's names are made up."""
        return next(name for name, formula in self._formulas.items() if formula == dimension)

    def failing(self, conditions: Iterable[Condition], box: Box) -> list[Condition]:
        return [x for x in conditions if self.outside([[x]], box) is not None]

    def outside(self, regions: Sequence[Sequence[Condition]], box: Box) -> Sizes | None:
        """Sizes at which each region has a condition that fails, if there are any."""
        conditions = [condition for region in regions for condition in region]
        box = self._narrowed(conditions, box)
        count = math.prod(map(len, box.values()))
        if count > _MOST_IN_ALL:
            raise InputError(
                f"the export holds only where {conditions[0].text}, and the ranges have too many "
                "combinations of sizes to check that: narrow them, or give them steps"
            )
        if count > _MOST_AT_ONCE:
            name, sizes = max(box.items(), key=lambda item: len(item[1]))
            halves = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
            return next(
                filter(None, (self.outside(regions, {**box, name: x}) for x in halves)), None
            )
        is_inside = functools.reduce(np.logical_or, (self._holds(x, box) for x in regions))
        if is_inside.all():
            return None
        place = np.unravel_index(np.argmin(is_inside), is_inside.shape)
        return {name: sizes[i] for (name, sizes), i in zip(box.items(), place, strict=True)}

    def inside(self, conditions: Sequence[Condition], box: Box) -> Box | None:
        """Wide ranges within `box` over which all hold, if there are any that are easy to find."""
        narrowed = self._narrowed(conditions, box)
        if math.prod(map(len, narrowed.values())) > _MOST_AT_ONCE:
            return None
        holds = self._holds(conditions, narrowed)
        if not len(places := np.argwhere(holds)):
            return None
        anchor, found = places[len(places) // 2], dict(box)
        for axis, (name, sizes) in enumerate(narrowed.items()):
            # With the earlier dimensions' whole new ranges, and one size of each later one.
            along = holds[(..., *anchor[axis + 1 :])].reshape(-1, len(sizes)).all(axis=0)
            if not along.any():
                return None
            if not along.all():
                found[name] = _widest_range(sizes, np.asarray(along))
                holds = holds.take([sizes.index(n) for n in found[name]], axis)
        return found

    def _narrowed(self, conditions: Sequence[Condition], box: Box) -> Box:
        """With one size for each dimension that no condition depends on."""
        used = {x for c in conditions for n in _names(c.formula) for x in _names(self._formulas[n])}
        return {x: sizes if x in used else middle(sizes) for x, sizes in box.items()}

    def _holds(self, conditions: Sequence[Condition], box: Box) -> np.ndarray:
        axes = np.ix_(*(np.arange(x.start, x.stop, x.step) for x in box.values()))
        dimensions = dict(zip(box, axes, strict=True))
        sizes = {name: evaluate(formula, dimensions) for name, formula in self._formulas.items()}
        holds = np.ones([len(x) for x in box.values()], bool)
        with np.errstate(all="ignore"):  # a size of 0 may be a divisor
            for condition in conditions:
                holds &= evaluate(condition.formula, sizes, OPERATORS)
        return holds


def middle(sizes: range) -> range:
    """One size, at about the geometric middle."""
    return sizes[math.isqrt(len(sizes) - 1) :][:1]


def _names(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return [name for part in formula[1:] for name in _names(part)]
    return [formula] if isinstance(formula, str) else []


def _widest_range(sizes: range, is_allowed: np.ndarray) -> range:
    """Of allowed sizes only. As any range, it starts on a multiple of its step."""
    widest = range(0)
    for stride in range(1, min(len(sizes), _WIDEST_STEP) + 1):
        first = -(sizes.start // sizes.step) % stride
        changes = np.diff(is_allowed[first::stride], prepend=False, append=False)
        runs = (sizes[first::stride][a:b] for a, b in np.flatnonzero(changes).reshape(-1, 2))
        widest = max([widest, *runs], key=len)
    return widest
