"""Lay a plan's tensors out so that its vectors are adjacent in memory."""

from collections.abc import Callable, Sequence

from tvm.ir import TensorRegion
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV
from tvm.tirx import Expr, IndexMap

from ..loop_nest import LoopNest, leaf_blocks, uses
from .plan import Tiling
from .stages import Stage

_REPACKING = "meta_schedule.layout_rewrite_preproc"


def lanes_last(schedule: Schedule, block: SBlockRV, vector: int) -> None:
    """Transpose the kernel's own tensors that the block walks across: its operands and sums."""
    statement = schedule.get(block)
    if vector < 0 or LoopNest(statement).channels_of(vector) is not None:
        return
    variable, parameters = statement.iter_vars[vector].var, schedule.mod["main"].params
    sums = statement.writes if statement.init is not None else []
    for kind, accesses in ("read", statement.reads), ("write", sums):
        for position, access in enumerate(accesses):
            along = [i for i, span in enumerate(access.region) if uses(span.min, variable)]
            is_own = not any(access.source.name == tensor.name for tensor in parameters)
            if is_own and len(along) == 1 and _long(access.source.shape[along[0] + 1 :]):
                schedule.transform_layout(block, (kind, position), _moving_last(along[0]))


def repack_weights(schedule: Schedule, stages: Sequence[Stage], plan: Sequence[Tiling]) -> None:
    """Store constant weights as the panels that the tiles read.

    It stands in for MetaSchedule's ``RewriteLayout``, which fails where a tile does not divide.
    """
    for stage, tiling in zip(stages, plan, strict=True):
        nest = stage.nest
        for operand in filter(nest.is_repackable, range(nest.operands)):
            access = nest.block.reads[operand]
            readers = [
                (block, position)
                for block in leaf_blocks(schedule)
                for position, read in enumerate(schedule.get(block).reads)
                if read.source.name == access.source.name
            ]
            if len(readers) == 1:
                ((block, position),) = readers
                copy = schedule.cache_read(block, position, "global")
                schedule.annotate(copy, _REPACKING, True)
                panels = _panels(nest, access, tiling)
                # A last panel's spare room is never read. TVM's passes refuse a copy that fills it.
                schedule.transform_layout(
                    copy, ("write", 0), panels, assume_injective_transform=True
                )


def _panels(nest: LoopNest, access: TensorRegion, tiling: Tiling) -> IndexMap:
    axes = {
        dimension: axis
        for axis in sorted(nest.long(nest.spatial), key=lambda axis: axis == tiling.vector)
        for dimension, span in enumerate(access.region)
        if span.min.same_as(nest.block.iter_vars[axis].var)
    }
    sizes = {
        dimension: min(tiling.tile[axis], nest.extents[axis]) for dimension, axis in axes.items()
    }

    def in_panels(*at: Expr) -> list[Expr]:
        panel = [at[dimension] // size for dimension, size in sizes.items()]
        steps = [index for dimension, index in enumerate(at) if dimension not in sizes]
        return panel + steps + [at[d] % size for d, size in sizes.items() if size > 1]

    return IndexMap.from_func(
        in_panels, len(access.region), index_dtype=str(access.source.shape[0].ty)
    )


def _moving_last(dimension: int) -> Callable[..., list[Expr]]:
    return lambda *at: [*at[:dimension], *at[dimension + 1 :], at[dimension]]


def _long(extents: Sequence[Expr]) -> bool:
    return any(int(extent) > 1 for extent in extents)
