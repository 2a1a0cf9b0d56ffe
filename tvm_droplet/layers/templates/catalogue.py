"""Find a kernel's template, note its settings in a schedule, and write its loops."""

import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, Schedule

from ...cpu.cpu import Cpu
from ...cpu.dots import DOTS
from ...loops.code import Code, index
from ...loops.formulas import ROLE, Formulas
from ...loops.loop_nest import nodes_of, opaque_block
from ...shapes.sizes import Extent, lower_bound, taking_sizes, varies
from .attention import Attention
from .product import Product
from .template import LEAST, MOST, Settings, Template
from .window import Window
from .winograd import Winograd

# Work directories store it, so another meaning of the settings needs another name.
SETTINGS = "droplet.settings.1"
_BY_SIZE = "by size"  # in place of the settings, which no record then stores
_BY_ANCHOR: dict[str, Any] = {
    "attention": Attention,
    "winograd": Winograd,
    "product": Product,
    "window": Window,
}


def has_template(func: tirx.PrimFunc) -> bool:
    return any(block.annotations.get(ROLE) in _BY_ANCHOR for block in nodes_of(func.body, SBlock))


def template_of(func: tirx.PrimFunc, cpu: Cpu) -> Template | None:
    if not has_template(func):
        return None
    formulas = Formulas(func)
    name = next(name for name in _BY_ANCHOR if name in formulas.roles)
    if sums := formulas.roles.get("planes") or formulas.roles.get("product"):
        # The weights may be packed for another CPU, whose code is being checked on this one.
        dot = DOTS.get(str(sums.factors[0].dtype))
        cpu = replace(cpu, bits=32 * int(sums.factors[1].shape[-1]) // (dot.group if dot else 1))
    return _BY_ANCHOR[name](formulas, cpu, formulas.roles[name])


def note_settings(schedule: Schedule, template: Template, settings: Settings) -> Schedule:
    """To stock TVM the schedule is still the kernel as it was given: right, and slow."""
    cpu = template.cpu
    text = json.dumps([[cpu.bits, cpu.registers, cpu.cores], settings], separators=(",", ":"))
    schedule.annotate(schedule.get_sblock(template.anchor.name), SETTINGS, text)
    return schedule


def note_by_size(func: tirx.PrimFunc, instances: Sequence[tirx.PrimFunc]) -> tirx.PrimFunc:
    """Give a kernel whose sizes vary the settings of scheduled `instances` of it.

    Each serves the sizes that are nearest to its own. Of two for one size, the first does.
    """
    notes = [noted for instance in instances if (noted := noted_in(instance))]
    cpu, by_size = notes[0][0], dict[int, Settings]()
    template = _template(func, cpu)
    for instance, (_, settings) in zip(instances, notes, strict=True):
        own = _template(instance, cpu)
        is_open = varies([template.measure])
        by_size.setdefault(own.measure, own.for_any_size(settings) if is_open else settings)
    taking = taking_sizes(func)  # held, or TVM would change the blocks that it shares with `func`
    schedule = Schedule(tvm.IRModule({"main": taking}))
    note_settings(schedule, template, {_BY_SIZE: sorted(by_size.items())})
    return func.with_body(schedule.mod["main"].body)


def settings_in(text: Any) -> tuple[Cpu, Settings]:
    cpu, settings = json.loads(str(text))
    return Cpu(*cpu), _with_tuples(settings)


def noted_in(func: tirx.PrimFunc) -> tuple[Cpu, Settings] | None:
    notes = (block.annotations.get(SETTINGS) for block in nodes_of(func.body, SBlock))
    return next((settings_in(text) for text in notes if text is not None), None)


def written_out(func: tirx.PrimFunc, features: Collection[str] = ()) -> tirx.PrimFunc:
    """With the template's loops, if its settings are noted."""
    if (noted := noted_in(func)) is None:
        return func
    (cpu, settings), template = noted, _template(func, noted[0])
    code, variants = Code(cpu.lanes(), features), settings.get(_BY_SIZE, [(0, settings)])
    for condition, own in _nearest(template.measure, variants):
        with code.when(condition):
            template.write(code, _with_tuples(own))
    return func.with_body(opaque_block("root", code.finish()))


def _nearest(size: Extent, variants: Sequence[Any]) -> Iterator[tuple[Any, Settings]]:
    """When each variant is the nearest by ratio. Those alike but for their blocks share code."""
    alike = itertools.groupby(variants, key=lambda variant: {**variant[1], "blocks": None})
    runs = [list(run) for _, run in alike]
    limits = [
        a[-1][1].get(MOST, math.isqrt(a[-1][0] * b[0][0])) + 1 for a, b in itertools.pairwise(runs)
    ]
    for run, low, high in zip(runs, [None, *limits], [*limits, None], strict=True):
        bounds = [] if low is None else [index(size) >= low]
        bounds += [] if high is None else [index(size) < high]
        least = lower_bound(size) if low is None else low
        yield tirx.all(*bounds) if bounds else True, {**run[-1][1], LEAST: least}


def _template(func: tirx.PrimFunc, cpu: Cpu) -> Template:
    template = template_of(func, cpu)
    assert template is not None
    return template


def _with_tuples(settings: Settings) -> Settings:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}
