"""What has been measured of a model with narrower arithmetic in its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

#: The name of each layer's arithmetic, by the layer's. One that is not listed keeps float32.
Mixture = Mapping[str, str]


@dataclass(frozen=True)
class Point:
    mixture: dict[str, str]
    #: On each of the search's examples.
    errors: list[float]


@dataclass
class Mixtures:
    """Nothing here depends on a tolerance. The tables go by arithmetic, and then by layer."""

    #: A digest of what the timings are of: the layers, their sizes, and the threads.
    layers: str = ""
    #: Of one call in float32.
    secs: float = 0.0
    #: What each layer takes off that, if it is faster at all.
    savings: dict[str, dict[str, float]] = field(default_factory=dict)
    #: A digest of what the errors are of: the examples, and the weights.
    examples: str = ""
    #: The model's error, where only that layer is narrowed.
    errors_alone: dict[str, dict[str, float]] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)

    def secs_of(self, mixture: Mixture) -> float:
        """Of one call, by the timings of its layers."""
        return self.secs - sum(self.saving(*step) for step in mixture.items())

    def saving(self, layer: str, arithmetic: str) -> float:
        return self.savings.get(arithmetic, {}).get(layer, 0.0)
