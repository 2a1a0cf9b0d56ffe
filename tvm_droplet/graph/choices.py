"""The decisions in compiling a model that are made by rule, unless timing has shown better."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..runtime.tensors import format_shape
from ..shapes.sizes import Extent
from .origins import nodes_in_origin


class Decision(str, enum.Enum):
    ALGORITHM = "algorithm"
    MICROKERNEL = "microkernel"
    FUSION = "fusion"
    # No pass asks these, but work directories may hold them.
    LAYOUT = "layout"
    THREADS = "threads"
    SCHEDULE = "schedule"


class SiteKey(NamedTuple):
    """What a decision is about. Layers of equal shape share it, as they share their kernels."""

    decision: Decision
    shapes: tuple[tuple[int | str, ...], ...] = ()  # a size that varies is its formula
    digests: tuple[str, ...] = ()  # of a stored `SCHEDULE`

    @staticmethod
    def of(decision: Decision, *shapes: Iterable[Extent]) -> "SiteKey":
        sizes = ((n if isinstance(n, int) else str(n) for n in shape) for shape in shapes)
        return SiteKey(decision, tuple(map(tuple, sizes)))

    def __str__(self) -> str:
        subject = ", ".join(map(format_shape, self.shapes)) or "a kernel"
        return f"{self.decision.value} of {subject}"


@dataclass
class Site:
    options: list[str]  # the rule's is the first
    value: str
    origins: set[str] = field(default_factory=set)


class Choices:
    """It answers the passes, and notes what they ask."""

    def __init__(self, chosen: Mapping[SiteKey, str] | None = None) -> None:
        self.chosen = dict(chosen or {})
        self.sites: dict[SiteKey, Site] = {}

    def choose(self, key: SiteKey, options: Sequence[str], origin: str) -> str:
        """The chosen option, if it is still among these, and else the first."""
        value = self._answer(key, options)
        if len(options) > 1:
            site = self.sites.setdefault(key, Site(list(options), value))
            site.origins.update(nodes_in_origin(origin))
        return value

    def agrees_with(self, other: "Choices") -> bool:
        """Whether it would answer alike all that the other has been asked."""
        return all(self._answer(key, s.options) == s.value for key, s in other.sites.items())

    def _answer(self, key: SiteKey, options: Sequence[str]) -> str:
        return self.chosen[key] if self.chosen.get(key) in options else options[0]
