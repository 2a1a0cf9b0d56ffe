"""Where a model's time goes."""

from dataclasses import dataclass, field

from ..runtime.metadata import Accuracy


@dataclass(frozen=True)
class Limits:
    flops: float
    weight_bandwidth: float  # in bytes for each second
    cache_bandwidth: float


@dataclass(frozen=True)
class KernelProfile:
    """Of all its calls in one call of the model."""

    name: str
    calls: int
    secs: float
    nodes: list[str]
    flop: float
    weight_bytes: float
    other_bytes: float
    #: If a tolerance has narrowed it: to what, and how many terms a lane then takes at once.
    arithmetic: str | None = None
    group: int = 1

    def bound(self, limits: Limits) -> tuple[str, float]:
        """What limits it, and the seconds that it would take at that limit."""
        reading = self.weight_bytes / limits.weight_bandwidth
        reading += self.other_bytes / limits.cache_bandwidth
        computing = self.flop / self.group / limits.flops
        return ("arithmetic", computing) if computing >= reading else ("bandwidth", reading)


@dataclass(frozen=True)
class SizedCall:
    """One point of a sweep along a dimension."""

    dimension: str
    sizes: dict[str, int]
    secs: float
    kernel_secs: dict[str, float]


@dataclass(frozen=True)
class Profile:
    secs: float  # of a whole call, from NumPy arrays to NumPy arrays
    threads: int
    limits: Limits
    kernels: list[KernelProfile]  # the slowest first
    sizes: dict[str, int] = field(default_factory=dict)  # of the dimensions that have ranges
    by_size: list[SizedCall] = field(default_factory=list)
    accuracy: Accuracy | None = None

    @property
    def between_secs(self) -> float:
        return max(self.secs - sum(kernel.secs for kernel in self.kernels), 0.0)
