"""Find a kernel's template, note its settings in a schedule, and write its loops."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.s_tir import SBlock, Schedule

from ..dots import DOTS
from ..loop_nest import nodes_of, opaque_block
from ..registers import VectorUnit
from .attention import Attention
from .code import Code
from .formulas import ROLE, Formulas
from .product import Product
from .template import Settings, Template
from .transformed import Strassen, Winograd
from .window import Window

# Work directories store it, so another meaning of the settings needs another name.
SETTINGS = "droplet.settings.1"
_BY_ANCHOR: dict[str, Any] = {
    "attention": Attention,
    "winograd": Winograd,
    "strassen": Strassen,
    "product": Product,
    "window": Window,
}


def has_template(func: tirx.PrimFunc) -> bool:
    return any(block.annotations.get(ROLE) in _BY_ANCHOR for block in nodes_of(func.body, SBlock))


def template_of(func: tirx.PrimFunc, unit: VectorUnit) -> Template | None:
    if not has_template(func):
        return None
    formulas = Formulas(func)
    name = next(name for name in _BY_ANCHOR if name in formulas.roles)
    if sums := formulas.roles.get("planes") or formulas.roles.get("product"):
        # The weights may be packed for another CPU, whose code is being checked on this one.
        dot = DOTS.get(str(sums.factors[0].dtype))
        unit = replace(unit, bits=32 * int(sums.factors[1].shape[-1]) // (dot.group if dot else 1))
    return _BY_ANCHOR[name](formulas, unit, formulas.roles[name])


def note_settings(schedule: Schedule, template: Template, settings: Settings) -> Schedule:
    """To stock TVM the schedule is still the kernel as it was given: right, and slow."""
    unit = template.unit
    text = json.dumps([[unit.bits, unit.registers, unit.cores], settings], separators=(",", ":"))
    schedule.annotate(schedule.get_sblock(template.anchor.name), SETTINGS, text)
    return schedule


def settings_in(text: Any) -> tuple[VectorUnit, Settings]:
    unit, settings = json.loads(str(text))
    return VectorUnit(*unit), {
        k: tuple(x) if isinstance(x, list) else x for k, x in settings.items()
    }


def noted_in(func: tirx.PrimFunc) -> tuple[VectorUnit, Settings] | None:
    notes = (block.annotations.get(SETTINGS) for block in nodes_of(func.body, SBlock))
    return next((settings_in(text) for text in notes if text is not None), None)


def written_out(func: tirx.PrimFunc, features: Collection[str] = ()) -> tirx.PrimFunc:
    """With the template's loops, if its settings are noted."""
    if (noted := noted_in(func)) is None:
        return func
    template, code = template_of(func, noted[0]), Code(noted[0].lanes(), features)
    assert template is not None
    template.write(code, noted[1])
    return func.with_body(opaque_block("root", code.finish()))
