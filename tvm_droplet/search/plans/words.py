"""A move between two tilings, as the trial log and the report tell it."""

from collections.abc import Iterator
from typing import Any

from ...loops.loop_nest import LoopNest
from ...loops.plans.plan import BESIDE, INLINE, WHOLE, Tiling
from ..axes import directions


def changes(nest: LoopNest, old: Tiling, new: Tiling) -> Iterator[str]:
    for name, before, after in zip(Tiling._fields, old, new, strict=True):
        if before != after:
            was, now = (_value(nest, name, value) for value in (before, after))
            yield f"{name.replace('_', ' ')} of {nest.name}: {was} to {now}"


def kinds(nest: LoopNest, old: Tiling, new: Tiling) -> Iterator[str]:
    """The same, in words that fit any kernel with such axes. They have none of its names."""
    long = nest.long(range(len(old.tile)))
    for name, before, after in zip(Tiling._fields, list[Any](old), list[Any](new), strict=True):
        if before == after:
            continue
        if name in ("tile", "jobs"):
            yield f"{name}: {directions(*([sizes[i] for i in long] for sizes in (before, after)))}"
        elif name in ("depth", "unroll"):
            yield f"{name}: {directions([before], [after])}"
        else:
            yield f"{name}: {after}"


def _value(nest: LoopNest, name: str, value: Any) -> str:
    names = [axis.var.name.removeprefix("v_") for axis in nest.block.iter_vars]
    match name:
        case "tile" | "jobs":
            long = nest.long(range(len(value)))
            return "x".join(str(value[i]) for i in long if i in nest.spatial or value[i] > 1) or "1"
        case "vector":
            return str(names[value])
        case "order":
            return " ".join(names[axis] for axis in value)
        case "place":
            return _place(value, "inline")
        case "copies":
            return "/".join(_place(place, "none") for place in value)
        case "peel" | "unroll_stores":
            return "yes" if value else "no"
    return "all" if value == WHOLE else str(value)


def _place(place: int, inline: str) -> str:
    return {INLINE: inline, BESIDE: "beside"}.get(place, f"level {place}")
