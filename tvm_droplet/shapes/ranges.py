"""Dimensions with ranges: their variables in TVM, and the sizes at which to tune and to check."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..runtime.dimensions import Dimension, Formula, Sizes
from .settling import spread
from .sizes import Extent, Size, Variable, domain_of, from_formula, value_at
from .tables import table_of

# Four sizes, each with up to eight times the work of the last. Beyond, settings hardly change.
_MOST_POINTS, _WIDEST_GAP = 4, 8
_FAR = 4  # times as large or as small, from which on a size wants settings of its own


def variables_of(dimensions: Sequence[Dimension]) -> list[Variable]:
    """Each counts steps, so that TVM can tell what divides its dimension."""
    return [
        Variable(number, *(size // x.step for size in (x.least, x.usual, x.most)))
        for number, x in enumerate(dimensions)
    ]


def values_at(dimensions: Sequence[Dimension], sizes: Sizes) -> dict[str, int]:
    """By the variables' names."""
    pairs = zip(variables_of(dimensions), dimensions, strict=True)
    return {variable.name: sizes[x.name] // x.step for variable, x in pairs}


def extents_of(shape: Sequence[Formula], dimensions: Sequence[Dimension]) -> tuple[Extent, ...]:
    pairs = zip(variables_of(dimensions), dimensions, strict=True)
    names: dict[Formula, Formula] = {x.name: ("*", variable.name, x.step) for variable, x in pairs}
    return tuple(from_formula(_renamed(size, names)) for size in shape)


def formula_of(extent: Extent, dimensions: Sequence[Dimension]) -> Formula:
    """In the user's names."""
    if not isinstance(extent, Size):
        return int(extent)
    names: dict[Formula, Formula] = {}
    for variable, x in zip(variables_of(dimensions), dimensions, strict=True):
        names[variable.name] = ("//", x.name, x.step) if x.step > 1 else x.name
        names["*", variable.name, x.step] = x.name
    return _renamed(extent.formula, names)


def largest_checked(shape: Sequence[Extent]) -> tuple[int, ...]:
    """Of a tensor's shapes at the ends of the ranges."""
    variables = {x for size in shape if isinstance(size, Size) for x in size.variables}
    lows = {x.name: x.least for x in variables}
    ends = [lows, *(lows | {x.name: x.most} for x in variables)]
    return max((tuple(value_at(size, end) for size in shape) for end in ends), key=math.prod)


def tuned_sizes(dimensions: Sequence[Dimension]) -> list[Sizes]:
    if not any(x.typical for x in dimensions):
        return _spread_sizes(dimensions)
    combinations = itertools.product(*(x.typical or [x.usual] for x in dimensions))
    return [dict(zip((x.name for x in dimensions), sizes, strict=True)) for sizes in combinations]


def fitted_sizes(dimensions: Sequence[Dimension]) -> list[Sizes]:
    """Those that get settings of their own: the tuned ones, and others far from all of them."""
    tuned = tuned_sizes(dimensions)

    def is_far(sizes: Sizes) -> bool:
        ratios = (math.prod(sizes.values()) / math.prod(other.values()) for other in tuned)
        return all(max(ratio, 1 / ratio) >= _FAR for ratio in ratios)

    return tuned + list(filter(is_far, _spread_sizes(dimensions)))


def ends(dimensions: Sequence[Dimension]) -> list[Sizes]:
    """One upper end at a time. All together may be huge, or more than the model takes."""
    lows = {x.name: x.least for x in dimensions}
    return [lows, *(lows | {x.name: x.most} for x in dimensions)]


def awkward_sizes(dimensions: Sequence[Dimension], seed: int) -> list[Sizes]:
    """Distinct primes just above each fitted size, so that all code runs, and one drawn size.

    Code may also take a short cut where sizes are multiples of 8, or are equal.
    """
    points = []
    for near in fitted_sizes(dimensions):
        point: dict[str, int] = {}
        for x in dimensions:
            above = (n for n in range(near[x.name] + x.step, x.most + 1, x.step))
            primes = (n for n in above if _is_odd_prime(n // x.step) and n not in point.values())
            point[x.name] = next(primes, max(near[x.name] - x.step, x.least))
        points.append(point)
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.ones(len(dimensions) + 1))  # so that it is no larger than an end
    points.append({x.name: spread(x.sizes, s) for x, s in zip(dimensions, shares, strict=False)})
    points.append({x.name: next((n for n in x.sizes if _is_round(n)), x.usual) for x in dimensions})
    common = (n for n in dimensions[0].sizes if n > 1 and all(n in x.sizes for x in dimensions))
    if len(dimensions) > 1 and (equal := next(common, None)):
        points.append({x.name: equal for x in dimensions})
    return [point for point in _distinct(points) if point not in ends(dimensions)]


def sizes_that_turn(condition: Size, dimensions: Sequence[Dimension]) -> Sizes | None:
    """The smallest at which a truth value is not as at the usual sizes. The others stay usual."""
    domain, usual = domain_of(condition), {x.name: x.usual for x in dimensions}
    table = table_of(condition.formula, domain)
    if table is None or not len(places := np.argwhere(table != condition.usual)):
        return None
    own = (dimensions[variable.number] for variable in condition.variables)
    # An empty tensor would hide most faults.
    is_empty = ((places == 0) & [values[0] == 0 for _, values in domain]).any(axis=1)
    best = places[is_empty.argmin()]
    return usual | {x.name: x.sizes[at] for x, at in zip(own, best, strict=True)}


def ladder(dimension: Dimension) -> list[int]:
    """The sizes at which latency is shown."""
    sizes = dimension.sizes
    powers = (dimension.step * 4**n for n in range(math.ceil(math.log(sizes[-1] + 1, 4))))
    rungs = [size for size in powers if size in sizes and 1.5 * size < sizes[-1]]
    return sorted({sizes[0], *rungs, *dimension.typical, sizes[-1]})


def _spread_sizes(dimensions: Sequence[Dimension]) -> list[Sizes]:
    """From the lower ends on, all growing together, each with some times the work of the last."""
    whole = math.prod(x.most / spread(x.sizes, 0) for x in dimensions)
    gap = min(math.log(_WIDEST_GAP) / math.log(max(whole, 2)), 0.4)
    shares = [n * gap for n in range(_MOST_POINTS) if n * gap < 1.001]
    if shares[-1] < 0.5:  # the lower ends are far smaller than the sizes in use
        shares.append(0.75)
    return _distinct({x.name: spread(x.sizes, share) for x in dimensions} for share in shares)


def _distinct(points: Iterable[Sizes]) -> list[Sizes]:
    return list({tuple(point.items()): point for point in points}.values())


def _is_round(size: int) -> bool:
    return size > 0 and size % 8 == 0


def _is_odd_prime(number: int) -> bool:
    return number > 2 and all(number % n for n in range(2, math.isqrt(number) + 1))


def _renamed(formula: Formula, names: Mapping[Formula, Formula]) -> Formula:
    if formula in names or not isinstance(formula, tuple):
        return names.get(formula, formula)
    symbol, a, b = formula
    return symbol, _renamed(a, names), _renamed(b, names)
