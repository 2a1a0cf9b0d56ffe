"""Draw a plan whose tiles suit the registers, and whose jobs suit the cores."""

import math
from collections.abc import Sequence

import numpy as np
import tvm

from ...loops.loop_nest import nodes_of
from ...loops.plans.options import StageOptions
from ...loops.plans.plan import BESIDE, INLINE, Plan, Tiling, places_in

_SHARPNESS = 10  # how strongly starts favour the tiles that the model likes
_WINDOW = 49  # reductions up to this long are windows, whose steps share their loads
_MOST_CODE = 150
_LIGHT_EPILOGUE = 24  # nodes of its expression
_TOLERATED_REPEATS = 1.3


def draw_plan(stages: Sequence[StageOptions], rng: np.random.Generator) -> Plan:
    """Consumers first, since where a stage may go depends on their loops."""
    plan: dict[int, Tiling] = {}
    for index, options in reversed(list(enumerate(stages))):
        tiling = _draw_tiling(options, rng)
        if not options.stage.is_output and options.stage.readers:
            reader, operand = options.stage.readers[0]
            place = _draw_place(stages[reader], plan[reader], operand, rng)
            if (
                not options.nest.reduced
                and stages[reader].nest.terms <= _WINDOW
                and rng.random() < 0.15
            ):
                place = INLINE
            tiling = tiling._replace(place=place)
        plan[index] = tiling
    return tuple(plan[index] for index in range(len(stages)))


def _draw_tiling(options: StageOptions, rng: np.random.Generator) -> Tiling:
    ones, copies = (1,) * len(options.extents), (INLINE,) * len(options.stage.inputs)
    order = list(options.spatial)
    if order and options.reduced and rng.random() < 0.5:
        order.insert(int(rng.integers(len(order))), order.pop())  # its operand stays in the cache
    vector = options.vectors[
        _favourite([options.shapes(v)[0][0] for v in options.vectors], 12, rng)
    ]
    shapes = options.shapes(vector)
    tile = shapes[_favourite([share for share, _ in shapes], _SHARPNESS, rng)][1]
    tiling = options.with_tile(
        Tiling(BESIDE, -1, ones, ones, tuple(order), copies=copies), vector, tile
    )
    is_window = options.nest.terms <= _WINDOW
    innermost = [options.extents[axis] for axis in options.reduced[-1:]]
    unrolls = [
        n
        for n in options.unrolls
        if (is_window or [n] == innermost) and options.code(tiling._replace(unroll=n)) <= _MOST_CODE
    ]
    epilogue = options.stage.epilogue
    is_light = not epilogue or len(nodes_of(epilogue.block.body, tvm.ir.Expr)) <= _LIGHT_EPILOGUE
    tiling = tiling._replace(unroll=max(unrolls, default=1), unroll_stores=is_window and is_light)
    return max((_draw_jobs(options, tiling, rng) for _ in range(3)), key=options.cost.balance)


def _draw_jobs(options: StageOptions, tiling: Tiling, rng: np.random.Generator) -> Tiling:
    """Cut axes until every core has work, the outer ones more often."""
    jobs, cores = list(tiling.jobs), options.cost.cpu.cores
    axes = [*tiling.order, *options.reduced[:1]]
    for axis in axes if rng.random() < 0.5 else map(int, rng.permutation(axes)):
        counts, wanted = options.jobs(tiling, axis), cores / math.prod(jobs)
        enough = [n for n in counts if n >= wanted] or counts[-1:]
        jobs[axis] = enough[0] if wanted <= 1 or rng.random() < 0.6 else enough[-1]
    return tiling._replace(jobs=tuple(jobs))


def _draw_place(
    reader: StageOptions, tiling: Tiling, operand: int, rng: np.random.Generator
) -> int:
    """Mostly the deepest at which little is computed twice."""
    if tiling.place == INLINE or not reader.slides_over(operand):
        return BESIDE
    places = places_in(tiling)
    cheap = [p for p in places if reader.cost.repeats(tiling, operand, p) <= _TOLERATED_REPEATS]
    if not reader.stage.is_output and rng.random() < 0.8:
        return BESIDE
    return cheap[-1] if rng.random() < 0.6 else int(rng.choice(cheap))


def _favourite(shares: Sequence[float], sharpness: int, rng: np.random.Generator) -> int:
    odds = (np.array(shares) / max(shares)) ** sharpness
    return int(rng.choice(len(odds), p=odds / odds.sum()))
