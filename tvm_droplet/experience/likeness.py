"""How alike two kernels are."""

import math
from typing import NamedTuple

_FAMILY_STEP = 0.7  # each difference in kind counts like twice the size along one axis


class Likeness(NamedTuple):
    """All that is kept of a kernel. It has none of the user's names."""

    digest: str
    #: From the general to the particular. Kernels that differ in the first have nothing in common.
    family: tuple[str, ...]
    #: Of its heaviest block: the terms of a sum, its rows of results, and the length of a row.
    sizes: tuple[int, ...]

    def gap(self, other: "Likeness") -> float:
        """0 for the same loops at the same sizes."""
        if self.family[0] != other.family[0]:
            return math.inf
        kinds = sum(a != b for a, b in zip(self.family, other.family, strict=True))
        sizes = zip(self.sizes, other.sizes, strict=True)
        return _FAMILY_STEP * kinds + sum(abs(math.log(a / b)) for a, b in sizes)
