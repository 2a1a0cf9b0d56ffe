"""A module's dimensions have no names, so `shapes` may give them some, to say which are one."""

import re
from typing import NamedTuple

from ...errors import InputError
from ...shapes.settling import Shapes
from .conditions import ProgramSizes, size_name


class NamedSizes(NamedTuple):
    #: By the inputs' names alone, with sizes in place of the names.
    shapes: Shapes
    #: By an input's name and an axis.
    names: dict[tuple[str, int], str]

    def by_symbol(self, sizes: ProgramSizes, module: str) -> dict[str, str]:
        """The names for the exporter's symbols."""
        found: dict[str, tuple[str, str]] = {}
        for (key, axis), name in self.names.items():
            if key in sizes.shapes and not isinstance(symbol := sizes.shapes[key][axis], int):
                other, place = found.setdefault(str(symbol), (name, size_name(key, axis)))
                if other != name:
                    raise InputError(
                        f"the export of {module} holds only where {place} == "
                        f"{size_name(key, axis)}, which are named {other!r} and {name!r}"
                    )
        return {symbol: name for symbol, (name, _) in found.items()}


def named_sizes(shapes: Shapes) -> NamedSizes:
    """From such as ``{"ids": ("batch", 128), "mask": "batchx128", "batch": "1..8"}``."""
    keys = sorted(map(str, shapes), key=len, reverse=True)
    token = re.compile(rf"({'|'.join(map(re.escape, keys))}|[^x]+)(?:x|$)")
    items: dict[str, list] = {key: [] for key in shapes}
    for key, value in shapes.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            items[key] += token.findall(item) if isinstance(item, str) else [item]
    names = {
        (key, axis): size
        for key, sizes in items.items()
        for axis, size in enumerate(sizes)
        if isinstance(size, str) and size in shapes
    }
    plain = {key: shape for key, shape in shapes.items() if key not in names.values()}
    if several := [name for name in names.values() if len(items[name]) != 1]:
        raise InputError(f"{several[0]!r} is one dimension, and takes one size or range")
    for key, _ in names:
        plain[key] = [items[x][0] if (key, at) in names else x for at, x in enumerate(items[key])]
    return NamedSizes(plain, names)
