"""A model's profile as text."""

from collections.abc import Iterator
from itertools import groupby

from ..runtime.dimensions import format_sizes
from ..workdir.profile import KernelProfile, Profile
from . import units
from .accuracy import accuracy_lines
from .summary import aligned

_NODES_WIDTH = 60
_SHOWN = 0.02  # of a call, at any size


def render_profile(profile: Profile) -> str:
    limits = profile.limits
    rows: list[tuple[str, ...]] = [
        ("kernel", "calls", "time", "share", "GFLOP/s", "of the limit", "in")
    ]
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
    if profile.accuracy:
        column = ["multiplies in", *(kernel.arithmetic or "" for kernel in profile.kernels)]
        rows = [(*row, cell) for row, cell in zip(rows, column, strict=True)]
    at = f" at {format_sizes(profile.sizes)}" if profile.sizes else ""
    nodes = ["nodes", *map(nodes_text, profile.kernels)]
    return "\n".join(
        [
            f"one call{at}: {units.latency(profile.secs)} on {profile.threads} thread(s), "
            f"of which {units.latency(profile.between_secs)} outside the kernels",
            *(accuracy_lines(profile.accuracy) if profile.accuracy else ()),
            *(f"{line}  {text}".rstrip() for line, text in zip(aligned(rows), nodes, strict=True)),
            f"limits: {limits.flops / 1e9:.0f} GFLOP/s; {limits.weight_bandwidth / 1e9:.0f} GB/s "
            f"for the weights, and {limits.cache_bandwidth / 1e9:.0f} GB/s for other tensors",
            *_by_size(profile),
        ]
    )


def _by_size(profile: Profile) -> Iterator[str]:
    """For each dimension, a column for each size."""
    for dimension, group in groupby(profile.by_size, key=lambda call: call.dimension):
        calls = list(group)
        others = {name: size for name, size in profile.sizes.items() if name != dimension}
        rows = [["size", *(str(call.sizes[dimension]) for call in calls)]]
        rows.append(["one call", *(units.latency(call.secs) for call in calls)])
        for name in calls[0].kernel_secs:
            if max(shares := [call.kernel_secs[name] / call.secs for call in calls]) > _SHOWN:
                rows.append([name, *(f"{share:.0%}" for share in shares)])
        at = f", at {format_sizes(others)}" if others else ""
        yield f"along {dimension!r}{at}:"
        yield from aligned(rows)


def nodes_text(kernel: KernelProfile) -> str:
    """As many as fit a line."""
    names = list(map(units.printable, kernel.nodes))
    count = sum(len(", ".join(names[: n + 1])) <= _NODES_WIDTH for n in range(1, len(names))) + 1
    shown = ", ".join(names[:count])
    return f"{shown} and {len(names) - count} more" if len(names) > count else shown
