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


def sentence(nest: LoopNest, tiling: Tiling) -> str:
    """What a plan says about one block."""
    if tiling.place == INLINE:
        return f"{nest.name} is computed where it is read."
    names, facts = _names(nest), []
    if tiling.place != BESIDE:
        facts.append("it runs inside the loops of the block that reads it")
    if len(tiling.order) > 1:
        facts.append(f"its tiles nest as {_value(nest, 'order', tiling.order)}")
    if sizes := [f"{n} of {x}" for x, n in zip(names, tiling.tile, strict=True) if n > 1]:
        facts.append(f"a tile has {' by '.join(sizes)}")
    if tiling.vector >= 0:
        facts.append(f"vectors run along {names[tiling.vector]}")
    if parts := [f"{x} into {n}" for x, n in zip(names, tiling.jobs, strict=True) if 1 < n < WHOLE]:
        facts.append(f"its jobs cut {' and '.join(parts)}")
    if tiling.depth != WHOLE:
        facts.append(f"a pass takes {tiling.depth} steps of the sum")
    if tiling.unroll > 1:
        facts.append(f"{tiling.unroll} steps of the sum are written out")
    if copies := sum(place != INLINE for place in tiling.copies):
        facts.append(f"{copies} input(s) are first copied")
    return f"{nest.name}: {'; '.join(facts) or 'it runs as written'}."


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
    names = _names(nest)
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


def _names(nest: LoopNest) -> list[str]:
    return [str(axis.var.name).removeprefix("v_") for axis in nest.block.iter_vars]


def _place(place: int, inline: str) -> str:
    return {INLINE: inline, BESIDE: "beside"}.get(place, f"level {place}")
