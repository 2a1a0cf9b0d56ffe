"""One setting of a layer's loops, as the search moves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

#: A value for each knob, by its name. Work directories store them as JSON.
Settings = Mapping[str, Any]
Setting = bool | int | str | tuple[int, ...]

_RIVALS = 3  # of a ranked knob's value, at each stride


@dataclass(frozen=True)
class Knob:
    """Its options are numbers, truth values or words. Neighbours are the next in their order."""

    name: str
    options: Sequence[Any]
    default: Setting
    needs: str | None = None  # a switch without which it changes nothing

    def neighbours(self, value: Setting, stride: int) -> list[Setting]:
        """The options `stride` steps away, from a value that need not be among them."""
        larger = sorted(option for option in self.options if option > value)
        smaller = sorted((option for option in self.options if option < value), reverse=True)
        return larger[stride - 1 : stride] + smaller[stride - 1 : stride]

    def kind_of(self, old: Setting, new: Setting) -> str:
        """A move, in words that mean the same in any layer."""
        return f"{self.name}: {old} to {new}"

    def steps_between(self, old: Setting, new: Setting) -> int:
        """The stride at which one is the other's neighbour."""
        strides = range(1, len(self.options) + 1)
        return next((stride for stride in strides if new in self.neighbours(old, stride)), 0)


class RankedKnob(Knob):
    """Its options are tiles, listed best first. Neighbours are the best of the others."""

    def neighbours(self, value: Setting, stride: int) -> list[Setting]:
        others = [option for option in self.options if option != value]
        return others[_RIVALS * (stride - 1) : _RIVALS * stride]

    def kind_of(self, old: Setting, new: Setting) -> str:
        """By the tiles' widths. Their heights mostly follow, from the registers and the rows."""
        (rows, vectors), (new_rows, new_vectors) = (cast(tuple[int, int], x) for x in (old, new))
        is_full = all(new_rows >= height for height, width in self.options if width == new_vectors)
        if new_vectors == vectors:
            return f"{self.name}: {'taller' if new_rows > rows else 'lower'}"
        return f"{self.name}: {vectors} to {new_vectors} vectors{'' if is_full else ', low'}"


class CountKnob(Knob):
    """Its options follow from the layer's sizes, so only the direction of a move carries over."""

    def kind_of(self, old: Setting, new: Setting) -> str:
        direction = "up" if cast(int, new) > cast(int, old) else "down"
        return f"{self.name}: {direction} {self.steps_between(old, new)}"


def changes(old: Settings, new: Settings) -> list[str]:
    """In words, as the trial log has them."""
    return [
        f"{name}: {_text(x)} to {_text(new[name])}" for name, x in old.items() if x != new[name]
    ]


def in_words(settings: Settings) -> str:
    return ", ".join(f"{name}: {_text(value)}" for name, value in settings.items())


def _text(value: Setting) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def with_tuples(settings: Settings) -> Settings:
    """From what JSON has made of them."""
    return {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}


def switch(name: str, default: bool, needs: str | None = None) -> Knob:
    return Knob(name, [False, True], default, needs)


def fixed(name: str, value: Setting) -> Knob:
    return Knob(name, [value], value)


def nearest(options: Sequence[int], wanted: float) -> int:
    """By their ratio."""
    return min(options, key=lambda option: max(option / wanted, wanted / option))
