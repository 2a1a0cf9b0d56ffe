"""Note a layer's settings in its kernel, and write the loops that they stand for."""

import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, Schedule

from ..cpu.cpu import Cpu
from ..loops.code import Code, index
from ..loops.loop_nest import nodes_of, opaque_block
from ..shapes.sizes import Extent, lower_bound, taking_sizes, varies
from .catalogue import layer_of
from .knob import Settings, with_tuples
from .layer import LEAST, MOST, Layer

# Work directories store it, so another meaning of the settings needs another name.
SETTINGS = "droplet.settings.1"
_BY_SIZE = "by size"  # in place of the settings, which no record then stores

#: A layer's measure, and the settings that were fitted to it.
_Variant = tuple[int, Settings]


def note_settings(schedule: Schedule, layer: Layer, settings: Settings) -> Schedule:
    """To stock TVM the schedule is still the kernel as it was given: right, and slow."""
    cpu = layer.cpu
    text = json.dumps([[cpu.bits, cpu.registers, cpu.cores], settings], separators=(",", ":"))
    schedule.annotate(schedule.get_sblock(layer.anchor.name), SETTINGS, text)
    return schedule


def note_by_size(
    func: tirx.PrimFunc, instances: Sequence[tirx.PrimFunc], cpu: Cpu
) -> tirx.PrimFunc:
    """Give a kernel whose sizes vary the settings of scheduled `instances` of it.

    Each serves the sizes that are nearest to its own. Of two for one size, the first does.
    """
    layer, by_size = _layer(func, cpu), dict[int, Settings]()
    for instance in instances:
        noted, own = noted_in(instance), _layer(instance, cpu)
        assert noted is not None
        settings = own.for_any_size(noted[1]) if varies([layer.measure]) else noted[1]
        by_size.setdefault(int(own.measure), settings)
    taking = taking_sizes(func)  # held, or TVM would change the blocks that it shares with `func`
    schedule = Schedule(tvm.IRModule({"main": taking}))
    note_settings(schedule, layer, {_BY_SIZE: sorted(by_size.items())})
    return func.with_body(schedule.mod["main"].body)


def settings_in(text: object) -> tuple[Cpu, Settings]:
    """From the annotation. Of the CPU it has only what the loops depend on."""
    cpu, settings = json.loads(str(text))
    return Cpu(*cpu), with_tuples(settings)


def noted_in(func: tirx.PrimFunc) -> tuple[Cpu, Settings] | None:
    notes = (block.annotations.get(SETTINGS) for block in nodes_of(func.body, SBlock))
    return next((settings_in(text) for text in notes if text is not None), None)


def written_out(func: tirx.PrimFunc, features: Collection[str] = ()) -> tirx.PrimFunc:
    """With its layer's own loops, if it has settings, for a CPU with these features."""
    if (noted := noted_in(func)) is None:
        return func
    (cpu, settings), layer = noted, _layer(func, noted[0])
    code, variants = Code(cpu.lanes(), features), settings.get(_BY_SIZE, [(0, settings)])
    for condition, own in _nearest(layer.measure, variants):
        with code.when(condition):
            layer.write(code, with_tuples(own))
    return func.with_body(opaque_block("root", code.finish()))


def _nearest(
    size: Extent, variants: Sequence[_Variant]
) -> Iterator[tuple[tirx.Expr | bool, Settings]]:
    """When each variant is the nearest by ratio. Those alike but for their blocks share code."""
    alike = itertools.groupby(variants, key=lambda variant: {**variant[1], "blocks": None})
    runs = [list(run) for _, run in alike]
    limits = [_first_size_of(later[0], run[-1]) for run, later in itertools.pairwise(runs)]
    for run, low, high in zip(runs, [None, *limits], [*limits, None], strict=True):
        bounds = [] if low is None else [index(size) >= low]
        bounds += [] if high is None else [index(size) < high]
        least = lower_bound(size) if low is None else low
        yield tirx.all(*bounds) if bounds else True, {**run[-1][1], LEAST: least}


def _first_size_of(variant: _Variant, before: _Variant) -> int:
    """Their geometric mean, unless the one before has a limit of its own."""
    return int(before[1].get(MOST, math.isqrt(before[0] * variant[0]))) + 1


def _layer(func: tirx.PrimFunc, cpu: Cpu) -> Layer:
    layer = layer_of(func, cpu)
    assert layer is not None
    return layer
