"""The sizes at which a library with ranges is timed."""

from collections.abc import Iterator

from ..errors import InputError, suggest
from ..runtime.dimensions import Sizes
from ..runtime.metadata import Signature
from ..shapes.ranges import ladder


def pinned(signature: Signature, fixed: Sizes) -> dict[str, int]:
    """The usual sizes, but for those that the user has `fixed`."""
    dimensions = {x.name: x for x in signature.dimensions}
    for name, size in fixed.items():
        if name not in dimensions:
            known = f"; it has {', '.join(map(repr, dimensions))}" if dimensions else ""
            hint = suggest(name, dimensions)
            raise InputError(f"the library has no dimension {name!r} with a range{known}{hint}")
        dimensions[name].require(size, "here")
    return {name: x.usual for name, x in dimensions.items()} | dict(fixed)


def sweeps(signature: Signature, fixed: Sizes) -> Iterator[tuple[str, dict[str, int]]]:
    """Each open dimension's name, with sizes along its range. The others stay where they are."""
    centre = pinned(signature, fixed)
    for dimension in (x for x in signature.dimensions if x.name not in fixed):
        for size in ladder(dimension):
            yield dimension.name, centre | {dimension.name: size}
