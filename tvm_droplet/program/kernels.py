"""A kernel as a library has it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..shapes.sizes import Extent, Size, Variable, vars_of


class Place(NamedTuple):
    """Where a tensor lies in a larger one."""

    whole: tuple[Extent, ...]
    start: tuple[Extent, ...]

    def of(self, indices: Sequence[tvm.ir.Expr]) -> list[tvm.ir.Expr]:
        """The indices in the whole of the element that has these in the tensor."""
        return [i + offset if offset else i for i, offset in zip(indices, self.start, strict=True)]


@dataclass(frozen=True)
class Kernel:
    name: str
    func: tirx.PrimFunc = field(compare=False)  # scheduled
    digest: int
    is_of_model: bool = True
    places: tuple[Place | None, ...] = ()  # of its parameters
    own_variables: tuple[Variable, ...] = ()

    @staticmethod
    def of(name: str, func: tirx.PrimFunc, *, is_of_model: bool = True) -> "Kernel":
        variables = tuple(filter(None, (Variable.named(var.name) for var in vars_of(func))))
        digest = tvm_ffi.structural_hash(func, map_free_vars=bool(variables))
        return Kernel(name, func, digest, is_of_model, own_variables=variables)

    @property
    def variables(self) -> list[Variable]:
        """Its code takes their values, before its tensors."""
        sizes = [n for place in self.places if place for n in (*place.whole, *place.start)]
        placing = {x for size in sizes if isinstance(size, Size) for x in size.variables}
        return sorted(placing.union(self.own_variables))

    @property
    def identity(self) -> str:
        """Equal for equal kernels, in any process."""
        return repr((self.name, self.digest, self.is_of_model, self.places, self.variables))

    def symbol(self, target: Target) -> str:
        return "kernel_" + hashlib.sha256(f"{self.identity} {target}".encode()).hexdigest()[:16]
