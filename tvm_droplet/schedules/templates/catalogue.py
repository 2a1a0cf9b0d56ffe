"""Find a kernel's template, note its settings in a schedule, and write its loops."""

import json
from typing import Any

from tvm import tirx
from tvm.s_tir import SBlock, Schedule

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


def written_out(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """With the template's loops, if its settings are noted."""
    for block in nodes_of(func.body, SBlock):
        if SETTINGS in block.annotations:
            unit, settings = settings_in(block.annotations[SETTINGS])
            template, code = template_of(func, unit), Code(unit.lanes())
            assert template is not None
            template.write(code, settings)
            return func.with_body(opaque_block("root", code.finish()))
    return func
