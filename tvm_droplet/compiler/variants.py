"""One model, lowered and scheduled under any choices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..frontend.model import Model
from ..graph.choices import Choices, SiteKey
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


class Scheduled(NamedTuple):
    mod: tvm.IRModule
    program: Program | None  # unless it needs TVM's virtual machine
    choices: Choices


def with_choices(model: Model, chosen: Mapping[SiteKey, str]) -> Model:
    choices = Choices(chosen)
    mod = model.lowerings(choices) if model.lowerings else model.mod
    return replace(model, mod=mod, chosen=choices.chosen, sites=choices.sites)


def schedule(model: Model, database: ms.Database | None, target: Target) -> Scheduled:
    choices = Choices(model.chosen)
    choices.sites |= model.sites
    mod, _ = apply_schedules(model.mod, database, target, choices, model.dimensions)
    program = native_program(mod, target, choices, model.ancestry, is_needed=bool(model.ranges))
    return Scheduled(mod, program, choices)
