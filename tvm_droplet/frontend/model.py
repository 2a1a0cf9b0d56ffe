"""A model as every step after the front end takes it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import tvm

from ..graph.choices import Choices, Site, SiteKey
from ..graph.origins import Ancestry
from ..runtime.dimensions import Dimension
from ..runtime.tensors import TensorSpec
from ..verify.reference import Reference, Run


class Ranges(NamedTuple):
    dimensions: tuple[Dimension, ...]
    inputs: tuple[TensorSpec, ...]  # with formulas for their shapes
    #: From the ordinary reference, those at other sizes.
    references: Callable[[Reference], Iterable[Reference]]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    name: str
    mod: tvm.IRModule
    inputs: tuple[TensorSpec, ...]  # at their usual sizes
    #: Another implementation, which gives the right outputs for any inputs.
    run: Run
    #: What it gave for the user's inputs, or for seeded ones.
    reference: Reference
    #: From that, what it gives for harder inputs.
    probes: Callable[[Reference], Iterable[Reference]] = lambda _: ()
    #: Each node as a model of its own, to find the one that fails a reference.
    nodes: Callable[[Reference], Iterable["Model"]] = lambda _: ()
    #: If it has branches: the model with each condition as an input, so that all can be checked.
    switchable: "Model | None" = None
    #: If it is quantised: the model cut into its layers, which can be held to a tight tolerance.
    by_layer: "Model | None" = None
    #: The branches that run on none of the inputs, and so have no reference.
    unchecked: tuple[str, ...] = ()
    #: ONNX Runtime at its fastest, on a number of threads.
    open_peer: Callable[[int], Run] | None = None
    ranges: Ranges | None = None
    ancestry: Ancestry = field(default_factory=dict)
    #: Once it is lowered: `mod` under the compiler's `Choices`, and the ones that it has now.
    lowerings: Callable[[Choices], tvm.IRModule] | None = None
    chosen: Mapping[SiteKey, str] = field(default_factory=dict)
    sites: Mapping[SiteKey, Site] = field(default_factory=dict)  # at which `mod` has made a choice

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self.ranges.dimensions if self.ranges else ()

    def references(self) -> Iterator[Reference]:
        yield self.reference
        yield from self.ranges.references(self.reference) if self.ranges else ()
        yield from self.probes(self.reference)
