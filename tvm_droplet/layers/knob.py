"""One setting of a layer's loops, as the search moves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: A value for each knob, by its name. Work directories store them as JSON.
Settings = Mapping[str, Any]
Setting = bool | int | str | tuple[int, ...]

_RIVALS = 3  # of a ranked knob's value, at each stride
_OCTAVE = 0.7  # how far apart a number and its double are, where two words are 1 apart


@dataclass(frozen=True)
class Knob:
    """Its options are numbers, truth values or words. Neighbours are the next in their order."""

    name: str
    options: Sequence[Any]
    default: Setting

    def neighbours(self, value: Setting, stride: int) -> list[Setting]:
        """The options `stride` steps away, from a value that need not be among them."""
        larger = sorted(option for option in self.options if option > value)
        smaller = sorted((option for option in self.options if option < value), reverse=True)
        return larger[stride - 1 : stride] + smaller[stride - 1 : stride]

    def features(self, value: Setting) -> list[float]:
        """Numbers that are close for values which are expected to be about as fast."""
        if isinstance(value, str):
            return [float(value == self.options[0])]
        return list(_OCTAVE * np.log2(np.array(value, float, ndmin=1) + 1))


class RankedKnob(Knob):
    """Its options, such as tiles, are listed best first. Neighbours are the best of the others."""

    def neighbours(self, value: Setting, stride: int) -> list[Setting]:
        others = [option for option in self.options if option != value]
        return others[_RIVALS * (stride - 1) : _RIVALS * stride]


def switch(name: str, default: bool) -> Knob:
    return Knob(name, [False, True], default)


def fixed(name: str, value: Setting) -> Knob:
    return Knob(name, [value], value)


def nearest(options: Sequence[int], wanted: float) -> int:
    """By their ratio."""
    return min(options, key=lambda option: max(option / wanted, wanted / option))
