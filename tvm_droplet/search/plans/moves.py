"""The neighbours of one stage's tiling, by the coordinate that changes."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ...loops.plans.options import MOST_CODE, StageOptions
from ...loops.plans.plan import BESIDE, INLINE, Tiling, cut

_RIVAL_SHAPES = 3


def tile_moves(options: StageOptions, tiling: Tiling, stride: int) -> Iterator[Tiling]:
    """A step along one axis, another of the model's favourites, or lanes along another axis."""
    vector, tile = tiling.vector, tiling.tile
    if vector < 0:
        return
    for axis in dict.fromkeys([vector, *reversed(options.spatial)]):
        for size in _steps(options.sizes(axis, axis == vector), tile[axis], stride):
            yield options.with_tile(tiling, vector, _with(tile, axis, size))
    # Registers are limited, so a wider tile must mostly be a lower one too.
    by_width = {shape[vector]: shape for _, shape in reversed(options.shapes(vector))}
    for width in _steps(sorted(by_width), tile[vector], stride):
        yield options.with_tile(tiling, vector, by_width[width])
    for _, shape in options.shapes(vector)[_RIVAL_SHAPES * (stride - 1) : _RIVAL_SHAPES * stride]:
        yield options.with_tile(tiling, vector, shape)
    for other in options.vectors:
        for _, shape in options.shapes(other)[stride - 1 : stride] if other != vector else ():
            yield options.with_tile(tiling, other, shape)
    if stride == 1 and vector in options.spatial and tile[vector] > 1:
        whole = tiling._replace(unroll=options.unrolls[-1])
        yield options.with_tile(whole, vector, _with(tile, vector, 1))


def job_moves(options: StageOptions, tiling: Tiling, stride: int) -> Iterator[Tiling]:
    """More or fewer parts of one axis, or another axis for the cores to share."""
    ones = (1,) * len(tiling.jobs)
    for axis in [*options.spatial, *options.reduced[:1]]:
        counts = options.jobs(tiling, axis)
        steps = _steps(counts, tiling.jobs[axis], 2 * stride - 1)
        if stride == 1:
            steps.append(counts[-1])
        for count in steps:
            yield tiling._replace(jobs=_with(tiling.jobs, axis, count))
        if stride == 1:
            count = next((n for n in counts if n >= options.cost.cpu.cores), counts[-1])
            yield tiling._replace(jobs=_with(ones, axis, count))


def order_moves(options: StageOptions, tiling: Tiling, stride: int) -> Iterator[Tiling]:
    """Take one loop out and put it in elsewhere."""
    for source, target in (
        itertools.permutations(range(len(tiling.order)), 2) if stride == 1 else ()
    ):
        order = list(tiling.order)
        order.insert(target, order.pop(source))
        yield tiling._replace(order=tuple(order))


def reduction_moves(options: StageOptions, tiling: Tiling, stride: int) -> Iterator[Tiling]:
    if not options.reduced:
        return
    for unroll in _steps(options.unrolls, tiling.unroll, stride):
        if options.code(tiling._replace(unroll=unroll)) <= 2 * MOST_CODE:
            yield tiling._replace(unroll=unroll)
    # One step would seldom bring a pass's operands into a nearer cache.
    for reach in (2 * stride - 1, 2 * stride, 2 * stride + 2):
        for depth in _steps(options.depths, tiling.depth, reach):
            yield tiling._replace(depth=depth)
    if stride == 1 and options.stage.is_output:
        yield tiling._replace(unroll_stores=not tiling.unroll_stores)


def copy_moves(options: StageOptions, tiling: Tiling, stride: int) -> Iterator[Tiling]:
    for position, operand in enumerate(options.stage.inputs):
        if stride == 1 and options.is_worth_copying(tiling.vector, operand):
            for place in [INLINE, *places(options, tiling)]:
                yield tiling._replace(copies=_with(tiling.copies, position, place))


def places(reader: StageOptions, tiling: Tiling) -> list[int]:
    """Those in a stage's loops that differ from each other."""
    counts = [math.prod(tiling.jobs), reader.nest.terms / min(tiling.depth, reader.nest.terms)]
    counts += [cut(reader.extents[i], tiling.tile[i], tiling.jobs[i])[1] for i in tiling.order]
    return [BESIDE, *(level for level, count in enumerate(counts, start=1) if count > 1)]


def _steps(ladder: Sequence[int], value: int, stride: int) -> list[int]:
    larger, smaller = [n for n in ladder if n > value], [n for n in ladder[::-1] if n < value]
    return larger[stride - 1 : stride] + smaller[stride - 1 : stride]


def _with(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])
