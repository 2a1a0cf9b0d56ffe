"""A model as the front end hands it to the compiler: a graph, and the means to check it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import tvm

from ..graph.relax_graph import tensors_in
from ..runtime.carried import Carried
from ..runtime.dimensions import Dimension
from ..runtime.tensors import TensorSpec
from ..shapes.ranges import formula_of
from ..shapes.sizes import size_of
from ..verify.reference import Reference, Run


class Ranges(NamedTuple):
    dimensions: tuple[Dimension, ...]
    inputs: tuple[TensorSpec, ...]  # with formulas for their shapes
    #: From the ordinary reference, those at other sizes.
    references: Callable[[Reference], Iterable[Reference]]


class Carrying(NamedTuple):
    carried: Carried
    #: From the ordinary reference, one of several calls that go on from each other.
    conversation: Callable[[Reference], Reference]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What a model has both before the graph passes and after them."""

    name: str
    mod: tvm.IRModule
    inputs: tuple[TensorSpec, ...]  # at their usual sizes
    #: Another implementation, which gives the right outputs for any inputs.
    run: Run
    #: What it gave for the user's inputs, or for seeded ones.
    reference: Reference
    #: From that, what it gives for harder inputs.
    probes: Callable[[Reference], Iterable[Reference]] = lambda _: ()
    _: KW_ONLY
    ranges: Ranges | None = None
    #: The branches that run on none of the inputs, and so have no reference.
    unchecked: tuple[str, ...] = ()
    #: ONNX Runtime at its fastest, on a number of threads.
    open_peer: Callable[[int], Run] | None = None
    carrying: Carrying | None = None
    #: If it rounds its activations: the relative error by which two right builds may differ.
    noise: float = 0.0

    @property
    def carried(self) -> Carried | None:
        return self.carrying.carried if self.carrying else None

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self.ranges.dimensions if self.ranges else ()

    def references(self) -> Iterator[Reference]:
        """All that a build has to agree with: the ordinary one, other sizes, and the probes."""
        yield self.reference
        if self.ranges:
            yield from self.ranges.references(self.reference)
        if self.carrying:
            yield self.carrying.conversation(self.reference)
        yield from self.probes(self.reference)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Imported(Model):
    """A model whose `mod` is a graph of Relax operators, for any target."""

    #: Each node as a model of its own, to find the one that fails a reference.
    nodes: Callable[[Reference], Iterable["Imported"]] = lambda _: ()
    #: If it has branches: the model with each condition as an input, so that all can be checked.
    switchable: "Imported | None" = None
    #: If it is quantised: the model cut into its layers, which can be held to a tight tolerance.
    by_layer: "Imported | None" = None


def outputs_of(mod: tvm.IRModule, dimensions: Sequence[Dimension]) -> Iterator[TensorSpec]:
    """As the graph has them, with numbers for names."""
    for number, kind in enumerate(tensors_in(mod["main"].body.body.ty)):
        shape = tuple(formula_of(size_of(size), dimensions) for size in kind.shape)
        yield TensorSpec(str(number), shape, str(kind.dtype))
