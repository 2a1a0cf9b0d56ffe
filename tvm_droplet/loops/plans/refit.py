"""Bring one kernel's plan to the sizes of another."""

import math
from collections.abc import Sequence

from .options import StageOptions
from .plan import BESIDE, INLINE, WHOLE, Plan, Tiling


def refitted_plan(stages: Sequence[StageOptions], plan: Plan) -> Plan | None:
    """`None` unless the two have the same stages, with the same axes."""
    if len(stages) != len(plan) or not all(map(_fits, stages, plan)):
        return None
    return tuple(map(_refitted, stages, plan))


def _fits(options: StageOptions, tiling: Tiling) -> bool:
    stage = options.stage
    may_move = bool(stage.readers) and not stage.is_output
    return (
        len(tiling.tile) == len(options.extents)
        and sorted(tiling.order) == sorted(options.spatial)
        and tiling.vector in options.vectors
        and (may_move or tiling.place == BESIDE)
        and not (tiling.place == INLINE and options.nest.reduced)
    )


def _refitted(options: StageOptions, tiling: Tiling) -> Tiling:
    tile = tuple(
        _nearest(options.sizes(axis, axis == tiling.vector), size)
        if size > 1 and axis in options.cost.loops
        else 1
        for axis, size in enumerate(tiling.tile)
    )
    copies = (*tiling.copies, *[INLINE] * len(options.stage.inputs))[: len(options.stage.inputs)]
    tiling = options.with_tile(tiling._replace(copies=copies), tiling.vector, tile)
    shared = [*options.spatial, *options.reduced[:1]]
    jobs = tuple(
        _nearest(options.jobs(tiling, axis), count) if axis in shared else 1
        for axis, count in enumerate(tiling.jobs)
    )
    depth = WHOLE if tiling.depth == WHOLE else _nearest(options.depths, tiling.depth)
    return tiling._replace(jobs=jobs, depth=depth, unroll=_nearest(options.unrolls, tiling.unroll))


def _nearest(options: Sequence[int], wanted: int) -> int:
    return min(options, key=lambda option: abs(math.log(option / wanted)))
