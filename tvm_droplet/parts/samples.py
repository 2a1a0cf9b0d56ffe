"""Calls like the user's, at other sizes. They show which of the inner sizes follow each other."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..frontend.sized_checks import stretched
from ..runtime.tensors import TensorSpec
from ..session.plan import Seen
from .graph import is_numeric
from .spaces import Space

Sample = dict[str, Any]
#: Each dimension takes them in another order, so that no two seem to follow each other.
_FACTORS = 0.55, 0.8, 1.25, 0.7, 0.4
_SAMPLES = 3
_ROUND = 32  # many networks of images take only multiples of this


def resized(sample: Mapping[str, Any], shapes: Seen) -> Sample:
    """Its values, cut or repeated. An empty array has none, and gets zeros."""
    specs = [TensorSpec(x, shape, sample[x].dtype.name) for x, shape in shapes.items()]
    blanks = {x.name: np.zeros(x.fixed_shape, sample[x.name].dtype) for x in specs}
    return {**sample, **blanks, **stretched(sample, specs)}


def variations(call: Sample, space: Space, runs: Callable[[Sample], bool]) -> list[Sample]:
    """Where no size can change, the floats do, for an inner size may depend on those."""
    found: list[Sample] = []
    for number in range(_SAMPLES):
        attempts = (resized(call, space.at(sizes)) for sizes in _sizes_to_try(space, number))
        last = _with_other_floats(call, _FACTORS[number])
        found += itertools.islice(filter(runs, itertools.chain(attempts, [last])), 1)
    return found


def smaller_shapes(space: Space) -> list[Seen]:
    """From the smallest up to below the usual ones, each a few times as large as the last."""
    sizes, found = space.usual, list[Seen]()
    while sizes and sizes[largest := max(sizes, key=sizes.__getitem__)] > 1:
        sizes[largest] = max(sizes[largest] // 4, 1)
        found.insert(0, space.at(sizes))
    return [x for x in found if min(itertools.chain(*x.values())) >= 0]


def _sizes_to_try(space: Space, number: int) -> Iterator[dict[str, int]]:
    """The boldest first."""
    usual, free, round_ones = space.usual, {}, {}
    for at, (name, size) in enumerate(usual.items()):
        factor, step = _FACTORS[(number + 2 * at) % len(_FACTORS)], math.gcd(size, _ROUND)
        # A small size would stay as it is, or become 1, which broadcasts.
        free[name] = round(size * factor) if size > 8 else size + 1 + (number + at) % _SAMPLES
        round_ones[name] = max(round(size * factor / step), 1) * step if size > 8 else free[name]
    large = [name for name, size in usual.items() if size > 1]
    tried = [usual]
    for sizes in free, usual | {x: free[x] for x in large}, round_ones:
        if sizes not in tried:
            tried.append(sizes)
            yield sizes


def _with_other_floats(call: Sample, factor: float) -> Sample:
    floats = (x for x, value in call.items() if is_numeric(value) and value.dtype.kind == "f")
    return call | {x: np.asarray(call[x] * factor, call[x].dtype) for x in floats}
