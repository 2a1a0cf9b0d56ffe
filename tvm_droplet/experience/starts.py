"""The schedule that a kernel has before it is timed: by rule, corrected by its relatives."""

from collections.abc import Iterator
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..layers.catalogue import is_layer, layer_of
from ..layers.default import default_schedule
from ..layers.knob import Settings, with_tuples
from ..layers.layer import Layer
from ..layers.settings import note_settings
from ..loops.default import nest_for, schedule_like
from ..loops.loop_nest import nests_of
from ..loops.nests.notes import noted
from ..loops.nests.options import nest_plan_from, options_of
from ..loops.plans.plan import Plan, plan_from
from .experience import Experience
from .likeness import Likeness

_LEAST_GAIN, _ERRORS = 0.015, 1.5  # that relatives must promise, for a move that nothing will time
_PLANS_TRIED = 3


def likeness_of(func: tirx.PrimFunc) -> Likeness:
    """Of a kernel whose sizes are fixed."""
    digest = f"{tvm_ffi.structural_hash(tirx.PrimFunc(func.params, func.body)) % 2**64:016x}"
    nests = [nest for nest in nests_of(func) if nest.block.writes and nest.block.iter_vars]
    if not nests:
        return Likeness(digest, ("no loops",), ())
    nest = max(nests, key=lambda nest: (bool(nest.factors), nest.iterations))
    dtype = str(nest.block.writes[0].source.dtype)
    row = nest.extents[nest.spatial[-1]] if nest.spatial else 1
    sizes = tuple(max(int(size), 1) for size in (nest.terms, nest.outputs // max(row, 1), row))
    if layer := layer_of(func):
        return Likeness(digest, ("layer", layer.role, type(layer).__name__, dtype), sizes)
    kind = "products" if nest.factors else "sums" if nest.reduced else "elements"
    axes = len(nest.long(nest.spatial)), len(nest.long(nest.reduced))
    return Likeness(digest, (kind, dtype, *map(str, (*axes, len(nests)))), sizes)


def start_for(
    func: tirx.PrimFunc, target: Target, experience: Experience | None, *, is_of_model: bool
) -> Schedule:
    """A model's kernels need their blocks for later steps, and a nest's plan has none."""
    if (
        (cpu := Cpu.of(target))
        and not is_of_model
        and (schedule := _of_a_nest(func, cpu, experience))
    ):
        return schedule
    if cpu is None or experience is None:
        return default_schedule(func, target)
    if layer := layer_of(func, replace(cpu, habits=experience.habits)):
        settings = first_settings(layer, likeness_of(func), experience)
        return note_settings(Schedule(tvm.IRModule({"main": func})), layer, settings)
    for plan, is_its_own in plans_of_relatives(likeness_of(func), experience):
        if schedule := schedule_like(func, cpu, plan, is_its_own=is_its_own):
            return schedule
    return default_schedule(func, target)


def first_settings(layer: Layer, likeness: Likeness, experience: Experience) -> Settings:
    """Its own best, or else its default with the moves that its relatives have clearly won by."""
    if (known := experience.kernels.get(likeness.digest)) and known.settings:
        return layer.fitting(with_tuples(known.settings))
    expected, settings = experience.expectations(likeness), dict(layer.default)
    for knob in layer.knobs:
        beliefs = {x: expected.get(knob.kind_of(knob.default, x)) for x in knob.options}
        beliefs.pop(knob.default, None)
        wins = {x: b.gain for x, b in beliefs.items() if b and b.is_above(_LEAST_GAIN, _ERRORS)}
        settings[knob.name] = max(wins, key=wins.__getitem__, default=knob.default)
    return settings


def plans_of_relatives(likeness: Likeness, experience: Experience) -> Iterator[tuple[Plan, bool]]:
    """The nearest first, each with whether it is the kernel's own."""
    planned = [known for known in experience.relatives(likeness) if known.plan]
    for known in planned[:_PLANS_TRIED]:
        yield plan_from(known.plan or ()), known.likeness.digest == likeness.digest


def _of_a_nest(func: tirx.PrimFunc, cpu: Cpu, experience: Experience | None) -> Schedule | None:
    if is_layer(func) or (nest := nest_for(func)) is None:
        return None
    known = experience.kernels.get(likeness_of(func).digest) if experience else None
    plan = nest_plan_from(known.nest_plan if known else None, options_of(nest, cpu))
    return noted(tvm.IRModule({"main": func}), plan, cpu)
