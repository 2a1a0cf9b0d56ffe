"""A design space with a matrix product padded to extents that tile well.

MetaSchedule's tiles must divide their loops, so 700 columns never fill whole vectors and a prime
extent cannot be tiled at all. The padded copy costs a pass over the operands; the search measures
both forms and keeps the faster.
"""

import math

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from .loop_nest import LoopNest
from .registers import VectorUnit

_MOST_WASTE = 1.2
_LEAST_REUSE = 32  # multiplications for each element that is copied
_ROW_MULTIPLE, _DEPTH_MULTIPLE = 4, 16


def pad_product(schedule: Schedule, block: SBlockRV, unit: VectorUnit) -> bool:
    """Returns whether that is worth trying. TVM raises unless the block is an Einstein sum."""
    nest = LoopNest(schedule.get(block))
    # Zeros leave only a sum of products unchanged.
    if not (nest.spatial and nest.factors and nest.block.body.indices) or nest.block.init is None:
        return False
    multiples = [_multiple(nest, position, unit) for position in range(len(nest.extents))]
    if max(multiples) > 1:
        schedule.pad_einsum(block, multiples)
    return max(multiples) > 1


def _multiple(nest: LoopNest, position: int, unit: VectorUnit) -> int:
    """What to round an axis up to."""
    extent, lanes = nest.extents[position], unit.lanes(nest.element_bits)
    if position == nest.spatial[-1]:
        wanted, good = 2 * lanes, range(lanes, lanes + 1)
    elif position in nest.spatial:
        wanted, good = _ROW_MULTIPLE, unit.tile_heights
    else:
        wanted, good = _DEPTH_MULTIPLE, unit.tile_depths
    tiles_well = any(extent % size == 0 for size in good)
    is_cheap = math.ceil(extent / wanted) * wanted <= _MOST_WASTE * extent
    return wanted if is_cheap and not tiles_well and _reuse(nest, position) >= _LEAST_REUSE else 1


def _reuse(nest: LoopNest, position: int) -> float:
    """The least that any tensor is reused which padding this axis would copy."""
    variable = nest.block.iter_vars[position].var
    sizes = [
        math.prod(map(int, access.source.shape))
        for access in [*nest.block.reads, *nest.block.writes]
        if any(variable.same_as(dimension.min) for dimension in access.region)
    ]
    return nest.iterations / max(sizes, default=math.inf)
