"""One model, lowered and scheduled under any choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..experience.experience import Experience
from ..frontend.model import Model
from ..graph.choices import Choices, Site, SiteKey
from ..graph.origins import Ancestry
from ..graph.repeats import has_open_loops
from ..layers.context import Packings
from ..program.models import native_program
from ..program.program import Program
from ..runtime.dimensions import Dimension
from .build import apply_schedules
from .passes import Form, as_kernels

_KEPT = 2  # the centre of a descent, and its latest neighbour


class _Lowering(NamedTuple):
    choices: Choices
    mod: tvm.IRModule
    packings: Packings


class Lowerings:
    """Call it with choices, for the prepared graph as kernels."""

    def __init__(
        self, prepared: tvm.IRModule, target: Target, form: Form, dimensions: Sequence[Dimension]
    ) -> None:
        self._prepared, self._target, self._form = prepared, target, form
        self._dimensions = dimensions
        self._kept: list[_Lowering] = []

    def __call__(self, choices: Choices) -> tvm.IRModule:
        found = next((x for x in self._kept if choices.agrees_with(x.choices)), None)
        if found is None:
            own = Choices(choices.chosen)
            earlier = {key: x for lowering in self._kept for key, x in lowering.packings.items()}
            graph = self._prepared, self._target, self._form
            found = _Lowering(own, *as_kernels(*graph, own, earlier, self._dimensions))
        self._kept = [found, *(x for x in self._kept if x is not found)][:_KEPT]
        choices.sites |= found.choices.sites
        return found.mod


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lowered(Model):
    """A model whose `mod` is a graph of fused kernels, for one target and one set of choices."""

    #: Gives `mod` under any choices.
    lowerings: Lowerings
    #: The places at which `mod` has made a choice.
    sites: Mapping[SiteKey, Site]
    #: The choices that take the place of the compiler's own.
    chosen: Mapping[SiteKey, str] = field(default_factory=dict)
    ancestry: Ancestry
    #: What was known of the machine when it was read. It decides how untuned kernels start.
    experience: Experience | None = None
    #: As in `Imported`, and lowered in the same form.
    switchable: "Lowered | None" = None


class Scheduled(NamedTuple):
    mod: tvm.IRModule
    program: Program | None  # unless it needs TVM's virtual machine


def with_choices(model: Lowered, chosen: Mapping[SiteKey, str]) -> Lowered:
    """The same model, lowered under other choices."""
    choices = Choices(chosen)
    mod = model.lowerings(choices)
    return replace(model, mod=mod, chosen=choices.chosen, sites=choices.sites)


def schedule(model: Lowered, database: ms.Database | None, target: Target) -> Scheduled:
    """Each kernel with its best record in `database`, or else as it starts."""
    mod, _ = apply_schedules(model.mod, database, target, model.experience, model.dimensions)
    is_needed = bool(model.ranges) or has_open_loops(mod)
    return Scheduled(mod, native_program(mod, target, model.ancestry, is_needed=is_needed))
