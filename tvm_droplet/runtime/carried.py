"""What a model carries from one call to the next, and which inputs follow from that.

Tensors go by their positions among the inputs or the outputs, and dimensions by their names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .dimensions import Dimension

#: A cache whose output is its input and the new positions.
GROWS = "grows"
#: It stays as the first call has given or computed it, like the keys of a cross-attention.
KEPT = "kept"
#: Its output takes its place, and it starts as zeros, like the hidden values of an LSTM.
REPLACED = "replaced"


@dataclass(frozen=True)
class Link:
    kind: str
    input: int
    output: int | None = None
    axis: int | None = None  # along which it grows


@dataclass(frozen=True)
class Carried:
    links: tuple[Link, ...]
    #: The dimensions that count the positions in the caches, and those of one call.
    past: str | None = None
    new: str | None = None
    count: int = 0  # the positions of one call, if that is no dimension
    #: For each input and then each output, its axis of the new positions. None for those linked.
    along: tuple[int | None, ...] = ()
    #: Inputs that a state can supply: ones for all positions, their numbers, and whether there
    #: is a past.
    mask: int | None = None
    positions: tuple[int, ...] = ()
    switch: int | None = None
    #: Whether a long call may be made as several short ones.
    takes_chunks: bool = False

    @cached_property
    def supplied(self) -> frozenset[int]:
        """The inputs that a call with a state may leave out."""
        others = (x for x in (self.mask, self.switch) if x is not None)
        return frozenset({*(link.input for link in self.links), *self.positions, *others})

    @cached_property
    def held_outputs(self) -> frozenset[int]:
        return frozenset(link.output for link in self.links if link.output is not None)

    def context(self, dimensions: Sequence[Dimension]) -> int | None:
        """The most positions that a state holds, if it counts any."""
        past = next((x for x in dimensions if x.name == self.past), None)
        return past.most + (self.count or 1) if past else None


def carried_from(fields: dict[str, Any]) -> Carried:
    """From its JSON."""
    lists: dict[str, Any] = {name: tuple(fields[name]) for name in ("along", "positions")}
    lists["links"] = tuple(Link(**link) for link in fields["links"])
    return Carried(**fields | lists)
