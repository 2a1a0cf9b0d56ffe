"""One model, lowered and scheduled under any choices."""

from collections.abc import Iterator, Mapping, Sequence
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
from ..layers.context import Packings, Rounding
from ..program.models import native_program
from ..program.program import Program
from ..runtime.dimensions import Dimension
from ..runtime.metadata import Accuracy, Signature
from ..runtime.tensors import Arrays
from ..verify.allowed_error import Within
from ..verify.reference import Reference
from .build import apply_schedules
from .passes import Form, as_kernels

_KEPT = 2  # the centre of a descent, and its latest neighbour
#: Times the tolerance, for inputs that are made up to reach other sizes. They are to show wrong
#: code, and a model may well bear its roundings worse on them than on its examples.
_MADE_UP = 10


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
            graph = self._prepared, self._target, self._form
            found = _Lowering(own, *as_kernels(*graph, own, self.packings, self._dimensions))
        self._kept = [found, *(x for x in self._kept if x is not found)][:_KEPT]
        choices.sites |= found.choices.sites
        return found.mod

    def rounded(self, choices: Choices, rounding: Rounding) -> tvm.IRModule:
        """With a narrower arithmetic in every layer that can take it. This one is not kept."""
        graph = self._prepared, self._target, self._form
        return as_kernels(*graph, choices, self.packings, self._dimensions, rounding)[0]

    @property
    def packings(self) -> Packings:
        return {key: x for lowering in self._kept for key, x in lowering.packings.items()}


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
    #: If it was tuned with a tolerance.
    accuracy: Accuracy | None = None
    #: If some layers have a narrower arithmetic: the same without, which is held to all probes.
    exact: "Lowered | None" = None
    #: And what that gives for the examples that were kept from the search.
    held_out: Sequence[Reference] = ()

    def references(self) -> Iterator[Reference]:
        if not (self.exact and self.accuracy):
            yield from super().references()
            return
        yield from self.held_out
        for reference in self.ranges.references(self.reference) if self.ranges else ():
            yield Within.of(reference, _MADE_UP * self.accuracy.tolerance, self.reference.outputs)

    def reference_for(self, inputs: Arrays) -> Reference:
        """For more of the user's own inputs."""
        reference = replace(self.reference, inputs=inputs, outputs=self.run(inputs))
        if self.exact and self.accuracy:
            return Within.of(reference, self.accuracy.tolerance)
        return reference


class Scheduled(NamedTuple):
    mod: tvm.IRModule
    program: Program | None  # unless it needs TVM's virtual machine


def with_choices(model: Lowered, chosen: Mapping[SiteKey, str]) -> Lowered:
    """The same model, lowered under other choices, and with its own arithmetic."""
    model, choices = model.exact or model, Choices(chosen)
    mod = model.lowerings(choices)
    return replace(model, mod=mod, chosen=choices.chosen, sites=choices.sites)


def schedule(model: Lowered, database: ms.Database | None, target: Target) -> Scheduled:
    """Each kernel with its best record in `database`, or else as it starts."""
    mod, _ = apply_schedules(model.mod, database, target, model.experience, model.dimensions)
    is_needed = bool(model.ranges) or has_open_loops(mod)
    signature = Signature("main", "main", (), dimensions=model.dimensions, carried=model.carried)
    return Scheduled(
        mod, native_program(mod, target, model.ancestry, signature, is_needed=is_needed)
    )
