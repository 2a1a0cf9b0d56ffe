"""A model's profile as text."""

from ..workdir.profile import KernelProfile, Profile
from . import units
from .summary import aligned

_NODES_WIDTH = 60


def render_profile(profile: Profile) -> str:
    limits = profile.limits
    rows = [("kernel", "calls", "time", "share", "GFLOP/s", "of the limit", "in")]
    for kernel in profile.kernels:
        kind, least = kernel.bound(limits)
        share, speed = kernel.secs / profile.secs, kernel.flop / kernel.secs / 1e9
        cells = (
            units.latency(kernel.secs),
            f"{share:.1%}",
            f"{speed:.0f}",
            f"{least / kernel.secs:.0%}",
        )
        rows.append((kernel.name, str(kernel.calls), *cells, kind))
    nodes = ["nodes", *map(nodes_text, profile.kernels)]
    return "\n".join(
        [
            f"one call: {units.latency(profile.secs)} on {profile.threads} thread(s), "
            f"of which {units.latency(profile.between_secs)} outside the kernels",
            *(f"{line}  {text}".rstrip() for line, text in zip(aligned(rows), nodes, strict=True)),
            f"limits: {limits.flops / 1e9:.0f} GFLOP/s; {limits.weight_bandwidth / 1e9:.0f} GB/s "
            f"for the weights, and {limits.cache_bandwidth / 1e9:.0f} GB/s for other tensors",
        ]
    )


def nodes_text(kernel: KernelProfile) -> str:
    """As many as fit a line. A name may hold anything, and must not steer a terminal."""
    names = [name if name.isprintable() else ascii(name) for name in kernel.nodes]
    count = sum(len(", ".join(names[: n + 1])) <= _NODES_WIDTH for n in range(1, len(names))) + 1
    return ", ".join(names[:count]) + f" and {len(names) - count} more" * (len(names) > count)
