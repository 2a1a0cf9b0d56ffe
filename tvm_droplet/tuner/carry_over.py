"""Keep what a work directory knows when the graph passes change a model's kernels.

Records are found by a kernel's structure, so those of a changed kernel no longer apply. Each new
kernel gets the decisions of the most similar old one, in each of its design spaces. These are
timed and stored beside the default schedule, so a poor fit does no harm.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..cpu.cpu import Cpu
from ..layers.catalogue import is_rounded, layer_of
from ..layers.default import default_schedule
from ..layers.knob import Settings
from ..layers.layer import Layer
from ..layers.settings import note_settings
from ..loops.loop_nest import nests_of
from ..search.core.axes import Values
from ..search.core.batch import as_candidate
from ..search.named_sketch import tiles_of
from ..search.plans.sketch import plan_of
from ..search.plans.subspace import PlanSubspace
from ..search.refitting import distance, like_theirs
from ..search.space import Point, Space
from ..search.subspace import Subspace
from ..search.templates import settings_of
from ..search.tiled_sketch import TiledSketch
from ..workdir.database import best_secs, ranked_records
from .recorder import Challenger, Recorder

logger = logging.getLogger(__name__)


def carry_over(
    recorder: Recorder, lines: Collection[int], context_of: Callable[[int], ms.TuneContext]
) -> None:
    """`lines` are those of the workloads of a model's tasks."""
    database, seeded = recorder.directory.database, 0
    gone = [
        record
        for line, workload in enumerate(recorder.directory.workloads)
        if workload is not None and line not in lines and not is_rounded(workload.mod["main"])
        for record in ranked_records(database, workload.mod, 1)
    ]
    for context in map(context_of, lines) if gone else ():
        if not best_secs(database, context.mod) and (seeds := list(_seeds(context, gone))):
            schedules = [default_schedule(context.mod["main"], context.target), *seeds]
            challengers = [Challenger(as_candidate(x), "carried over") for x in schedules]
            seeded += any(recorder.retime(context, challengers))
    if seeded:
        logger.warning(
            "%d stored kernel(s) are not in the model as it is compiled now: "
            "their records stay, and their tiles have seeded %d new kernel(s)",
            *(len(gone), seeded),
        )


def _seeds(context: ms.TuneContext, records: list[TuningRecord]) -> Iterator[Schedule]:
    cpu = Cpu.of(context.target)
    if cpu and (template := layer_of(context.mod["main"], cpu)):
        nearest = min(records, key=partial(_gap, context.mod))
        settings = _settings_like(template, nearest)
        yield note_settings(Schedule(context.mod), template, settings)
        return
    space = Space(context, context.generate_design_space(), finishing=True)
    for sketch in space.design_sketches:
        subspace = space.subspace(sketch)
        if isinstance(subspace, PlanSubspace):
            values = _plan_like_theirs(subspace, context.mod, records)
        else:
            values = _tiles_like_theirs(subspace, context, records)
        if values and (replayed := space.replay(Point(sketch, values), 1)):
            yield replayed[1]


def _gap(mod: tvm.IRModule, record: TuningRecord) -> float:
    def lengths(kernel: tvm.IRModule) -> list[int]:
        nest = max(nests_of(kernel["main"]), key=lambda nest: nest.iterations)
        return [nest.terms, nest.outputs, nest.extents[nest.spatial[-1]] if nest.spatial else 1]

    return float(np.abs(np.log(lengths(mod)) - np.log(lengths(record.workload.mod))).sum())


def _settings_like(template: Layer, record: Any) -> Settings:
    """Another template's settings where they fit, or a schedule's innermost tile."""
    theirs, options = dict(settings_of(record.trace) or {}), template.options
    if plan := plan_of(record.trace):
        sizes = list(max((tiling.tile for tiling in plan), key=math.prod))
        sizes = [size for size in sizes if size > 1]
    else:  # of MetaSchedule's tiles, the spatial ones have four levels
        sizes = [tile[-1] for tile in tiles_of(record.trace) if len(tile) == 4]
    if sizes and "tile" in options:
        wanted = np.log([math.prod(sizes[:-1]), sizes[-1] / template.lanes])
        theirs["tile"] = min(options["tile"], key=lambda x: np.abs(np.log(x) - wanted).sum())
    return template.fitting(theirs)


def _plan_like_theirs(
    subspace: PlanSubspace, mod: tvm.IRModule, records: list[TuningRecord]
) -> Values:
    planned = (record for record in records if plan_of(record.trace))
    nearest = min(planned, key=partial(_gap, mod), default=None)
    if nearest is None or not (plan := plan_of(nearest.trace)):
        return subspace.favourite
    return subspace.like(plan)


def _tiles_like_theirs(
    subspace: Subspace, context: ms.TuneContext, records: list[TuningRecord]
) -> Values:
    gaps = [distance(subspace, tiles_of(record.trace)) for record in records]
    if min(gaps) == math.inf:
        return ()
    nearest = records[gaps.index(min(gaps))]
    old = TiledSketch(nearest.workload.mod, nearest.trace, context.target.kind.name == "llvm")
    return like_theirs(subspace, old.read(nearest.trace))
