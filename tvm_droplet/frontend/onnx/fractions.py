"""Floats that are computed from a size that varies, as in ``floor(0.7 * width)``.

No formula of whole numbers rounds as floats do. So such a number is a table of its values, one for
each that the size takes. Once it is whole again, a formula is fitted to the table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ...shapes.sizes import Extent, Size, Varies, domain_of
from ...shapes.tables import staircase, table_of

_LONGEST_TABLE = 1 << 20


@dataclass(frozen=True, eq=False)
class Tabulated:
    size: Size
    least: int  # the size that the first of the values is for
    values: np.ndarray

    @staticmethod
    def of(size: Size, dtype: str) -> "Tabulated":
        sizes = table_of(size.formula, domain_of(size))
        if sizes is None or np.ptp(sizes) > _LONGEST_TABLE:
            raise Varies
        return Tabulated(
            size, int(sizes.min()), np.arange(sizes.min(), sizes.max() + 1).astype(dtype)
        )

    def as_formula(self) -> "Extent | Tabulated":
        """Itself, unless its values are whole and a formula has them all."""
        if not (np.isfinite(self.values) & (self.values == np.floor(self.values))).all():
            return self
        sizes = np.arange(len(self.values)) + self.least
        if (line := staircase(sizes, self.values.astype("int64"))) is None:
            return self
        return (line[0] * self.size + line[1]) // line[2]


Number: TypeAlias = Extent | float | Tabulated


def computed(function: Callable[..., np.ndarray], dtype: str, *operands: Number) -> Number:
    """Of operands of this type. It raises `Varies` if they follow from different sizes."""
    numbers = [Tabulated.of(x, dtype) if isinstance(x, Size) else x for x in operands]
    tables = [x for x in numbers if isinstance(x, Tabulated)]
    if any(table.size != tables[0].size for table in tables):
        raise Varies
    arrays = (x.values if isinstance(x, Tabulated) else np.asarray(x, dtype) for x in numbers)
    with np.errstate(all="ignore"):
        values = function(*arrays)
    if tables:
        return Tabulated(tables[0].size, tables[0].least, values).as_formula()
    return int(values) if float(values).is_integer() else float(values)
