"""The plan with the fewest modelled cycles, among those that are quick to find and to compile.

The search draws from many more. It can afford to: it gives up on a build that takes too long.
"""

from collections.abc import Iterator, Sequence

from ..registers import LEAST_LANES
from .cost import cycles_by_stage
from .options import StageOptions, Tile
from .plan import BESIDE, INLINE, Plan, Tiling, places_in

#: What one vector of an unknown formula is taken to cost, to decide on threads.
VECTOR_CYCLES = 8
# The vectors in a tile that is no product's. Two hide much of a long formula's latency. A sum's
# step is one addition, and needs more.
_MOST_VECTORS, _MOST_VECTORS_OF_SUMS = 2, 4
_BALANCED = 0.95  # the share of the cores that is to be at work, on average
_TIE = 0.98  # of the best tile's efficiency; the model is no finer than that


def cheapest_plan(stages: Sequence[StageOptions]) -> Plan | None:
    """Each stage gets its cheapest tiling, and then, consumers first, its cheapest place.

    `None` if that plan would be slow to compile, or could not use the cores.
    """
    plan = tuple(map(_cheapest_tiling, stages))
    for options, tiling in zip(stages, plan, strict=True):
        if _ends_short_needlessly(options, tiling) or _cannot_be_shared(options, tiling):
            return None
    costs = [options.cost for options in stages]
    for index in reversed(range(len(stages))):
        placed = _with_each_place(stages, plan, index)
        plan = min(placed, key=lambda candidate: sum(cycles_by_stage(costs, candidate)))
    return plan


def _cheapest_tiling(options: StageOptions) -> Tiling:
    ones, copies = (1,) * len(options.extents), (INLINE,) * len(options.stage.inputs)
    order = tuple(options.spatial)
    if options.nest.factors and len(order) > 1:
        # Columns before rows, so that a panel of the right operand stays in the cache.
        order = (*order[:-2], order[-1], order[-2])
    plain = Tiling(BESIDE, -1, ones, ones, order, copies=copies)
    tilings = (
        _shared_out(options, options.with_tile(plain, vector, _best_tile(options, vector)))
        for vector in _vector_axes(options)
    )
    return min(tilings, key=lambda tiling: options.cost.cycles(tiling, False))


def _vector_axes(options: StageOptions) -> list[int]:
    """A sum along rows keeps its lanes there. The model underrates what gathering them costs."""
    row = options.nest.row_axis
    if row is not None and row in options.vectors and not options.nest.factors:
        return [row]
    return options.vectors


def _best_tile(options: StageOptions, vector: int) -> Tile:
    """Only a product or a pixel's channels gain by several rows. Each row is more code."""
    if vector < 0 or options.nest.factors or options.cost.channels[vector] is not None:
        return options.shapes(vector)[0][1]
    most_lanes = options.cost.lanes * (_MOST_VECTORS_OF_SUMS if options.reduced else _MOST_VECTORS)
    single_rows = [
        tuple(width if axis == vector else 1 for axis in range(len(options.extents)))
        for width in options.sizes(vector, True)
        if width <= most_lanes
    ]
    rated = options.rated(vector, single_rows)
    return max(tile for efficiency, tile in rated if efficiency >= _TIE * rated[0][0])


def _shared_out(options: StageOptions, tiling: Tiling) -> Tiling:
    """Cut the outer axes into more and more jobs, until no core is left waiting."""
    for axis in tiling.order:
        for count in options.jobs(tiling, axis):
            if not _leaves_cores_idle(options, tiling):
                return tiling
            tiling = tiling._replace(jobs=(*tiling.jobs[:axis], count, *tiling.jobs[axis + 1 :]))
    return tiling


def _leaves_cores_idle(options: StageOptions, tiling: Tiling) -> bool:
    cpu = options.cost.cpu
    has_work_for_all = cpu.is_worth_threads(options.nest.iterations, VECTOR_CYCLES)
    return has_work_for_all and options.cost.balance(tiling) < _BALANCED * cpu.cores


def _cannot_be_shared(options: StageOptions, tiling: Tiling) -> bool:
    """Whether cores wait because a plan cannot cut an axis that ends in a short vector."""
    return _leaves_cores_idle(options, tiling) and any(
        options.extents[axis] > tiling.tile[axis] and options.jobs(tiling, axis) == [1]
        for axis in tiling.order
    )


def _ends_short_needlessly(options: StageOptions, tiling: Tiling) -> bool:
    """Whether a sum along a row ends in a short vector, though an odd width would divide the row.

    Plans have no such widths, and the short vector doubles the time to schedule and compile.
    """
    if tiling.vector not in options.reduced:
        return False
    length = options.extents[tiling.vector]
    widths = range(LEAST_LANES, min(_MOST_VECTORS * options.cost.lanes + 1, length))
    return length % tiling.tile[tiling.vector] > 0 and any(length % n == 0 for n in widths)


def _with_each_place(stages: Sequence[StageOptions], plan: Plan, index: int) -> Iterator[Plan]:
    """The deepest comes first and so wins a tie, for it needs the fewest loops of its own."""
    stage, places = stages[index].stage, [BESIDE]
    if stage.readers and not stage.is_output:
        reader, operand = stage.readers[0]
        if stages[reader].slides_over(operand):
            places = places_in(plan[reader])
    for place in reversed(places):
        yield (*plan[:index], plan[index]._replace(place=place), *plan[index + 1 :])
