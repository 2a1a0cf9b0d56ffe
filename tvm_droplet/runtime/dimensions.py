"""The dimensions that may differ from call to call, and the sizes that follow from them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import InputError

#: A number, a dimension's name, or an operator with its operands, as in ``("+", "past", 1)``.
Formula: TypeAlias = int | str | tuple[str, "Formula", "Formula"]
#: The size of each dimension in one call, by name.
Sizes = Mapping[str, int]
OPERATORS: Mapping[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"//": operator.floordiv, "%": operator.mod, "min": min, "max": max},
}


@dataclass(frozen=True)
class Dimension:
    name: str
    least: int
    most: int
    step: int  # all its sizes are multiples of it
    usual: int  # where one size must stand for all
    typical: tuple[int, ...] = ()  # as the user gave them

    @property
    def sizes(self) -> range:
        return range(self.least, self.most + 1, self.step)

    def require(self, size: int, where: str) -> None:
        if size not in self.sizes:
            steps = f" in steps of {self.step}" if self.step > 1 else ""
            raise InputError(
                f"dimension {self.name!r} is {size} {where}, "
                f"outside its range of {self.least} to {self.most}{steps}"
            )


def evaluate(
    formula: Formula, sizes: Mapping[str, Any], operators: Mapping[str, Any] = OPERATORS
) -> Any:
    if isinstance(formula, tuple):
        return operators[formula[0]](*(evaluate(x, sizes, operators) for x in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula


def as_text(formula: Formula, *, is_part: bool = False) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    a, b = (as_text(x, is_part=not formula[0].isalpha()) for x in formula[1:])
    if formula[0].isalpha():
        return f"{formula[0]}({a}, {b})"
    return f"({a} {formula[0]} {b})" if is_part else f"{a} {formula[0]} {b}"


def mentions(formula: Formula, name: str) -> bool:
    if isinstance(formula, tuple):
        return any(mentions(part, name) for part in formula[1:])
    return formula == name


def from_json(content: int | str | list) -> Formula:
    if not isinstance(content, list):
        return content
    symbol, a, b = content
    return symbol, from_json(a), from_json(b)


def format_sizes(sizes: Sizes) -> str:
    """A name may hold anything, and must not steer a terminal."""
    return ", ".join(f"{x if x.isprintable() else ascii(x)}={n}" for x, n in sizes.items())


def sizes_in(
    dimensions: Sequence[Dimension],
    declared: Mapping[str, Sequence[Formula]],
    shapes: Mapping[str, Sequence[int]],
) -> dict[str, int]:
    """What these shapes of inputs say of the dimensions. It names one on which they disagree."""
    for name, shape in shapes.items():
        if len(shape) != len(declared[name]):
            wanted = ", ".join(map(as_text, declared[name]))
            raise InputError(f"input {name!r} must have the shape [{wanted}], not {list(shape)}")
    axes = [(x, *pair) for x in shapes for pair in zip(declared[x], shapes[x], strict=True)]
    sizes: dict[str, int] = {}
    for dimension in dimensions:
        found = [(name, size) for name, formula, size in axes if formula == dimension.name]
        for name, size in found:
            dimension.require(size, f"in input {name!r}")
            if sizes.setdefault(dimension.name, size) != size:
                raise InputError(
                    f"dimension {dimension.name!r} is {found[0][1]} in input {found[0][0]!r}, "
                    f"but {size} in input {name!r}"
                )
    for name, formula, size in axes if len(sizes) == len(dimensions) else ():
        if isinstance(formula, tuple) and size != (due := evaluate(formula, sizes)):
            raise InputError(
                f"dimension {as_text(formula)!r} is {size} in input {name!r}, "
                f"but {due} with {format_sizes(sizes)}"
            )
    return sizes
