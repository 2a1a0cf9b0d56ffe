"""The decisions in compiling a model that are made by rule, unless timing has shown better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..frontend.origins import nodes_in_origin


@dataclass
class Site:
    """One decision. Layers of equal shape share it, as they share their kernels."""

    kind: str
    options: list[str]  # the rule's is the first
    value: str
    origins: set[str] = field(default_factory=set)


class Choices:
    """It answers the passes, and notes what they ask."""

    def __init__(self, chosen: Mapping[str, str] | None = None) -> None:
        self.chosen = dict(chosen or {})
        self.sites: dict[str, Site] = {}

    def choose(self, kind: str, subject: str, options: Sequence[str], origin: str) -> str:
        key = f"{kind} of {subject}"
        value = self._answer(key, options)
        if len(options) > 1:
            self.sites.setdefault(key, Site(kind, list(options), value)).origins.update(
                nodes_in_origin(origin)
            )
        return value

    def agrees_with(self, other: "Choices") -> bool:
        """Whether it would answer alike all that the other has been asked."""
        return all(self._answer(key, s.options) == s.value for key, s in other.sites.items())

    def _answer(self, key: str, options: Sequence[str]) -> str:
        return self.chosen[key] if self.chosen.get(key) in options else options[0]
