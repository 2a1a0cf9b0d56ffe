"""A kernel with symbolic extents, and the sizes or ranges that the user gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import tvm
from tvm import tirx

from ..errors import InputError
from ..loops.loop_nest import nodes_of
from ..runtime.dimensions import Dimension, Formula, Sizes, evaluate
from ..runtime.tensors import Arrays
from ..shapes.settling import Shapes, Typical, settle
from ..shapes.sizes import IN_TIR, Variable, Varies, as_formula, substituted_in, vars_of
from ..verify.parameters import names_of

_Entry = TypeVar("_Entry")


@dataclass(frozen=True, eq=False)
class RangedKernel:
    """Its variables count elements, whatever their dimensions' steps."""

    func: tirx.PrimFunc
    dimensions: tuple[Dimension, ...]
    shapes: Mapping[str, tuple[Formula, ...]]

    def var_of(self, dimension: Dimension) -> tvm.ir.Var:
        name = _variable(self.dimensions, dimension).name
        return next(var for var in vars_of(self.func) if var.name == name)

    def at(self, sizes: Sizes) -> tirx.PrimFunc:
        return substituted_in(self.func, {self.var_of(x): sizes[x.name] for x in self.dimensions})


def symbolic_vars(func: tirx.PrimFunc) -> list[tvm.ir.Var]:
    shapes = [list(x.shape) for x in func.params if tirx.is_buffer_var(x)]
    return list(dict.fromkeys(nodes_of(shapes, tvm.ir.Var)))


def read_kernels(
    functions: Mapping[str, tirx.PrimFunc], shapes: Shapes, given: Arrays, typical: Typical
) -> dict[str, RangedKernel]:
    """Each takes the entries that name its own tensors and extents."""
    names = {
        name: {*names_of(func), *(str(var.name) for var in symbolic_vars(func))}
        for name, func in functions.items()
    }
    strays = {*shapes, *typical}.difference(*names.values())  # for the first to refuse

    def own(name: str, entries: Mapping[str, _Entry]) -> dict[str, _Entry]:
        return {key: value for key, value in entries.items() if key in names[name] | strays}

    return {
        name: _read(name, func, own(name, shapes), given, own(name, typical))
        for name, func in functions.items()
    }


def _read(
    name: str, func: tirx.PrimFunc, shapes: Shapes, given: Arrays, typical: Typical
) -> RangedKernel:
    """It has no dimensions if all its extents get one size."""
    variables = symbolic_vars(func)
    if len({var.name for var in variables}) < len(variables):
        raise InputError(f"two of the symbolic extents of {name} have the same name")
    tensors = {
        x: p for x, p in zip(names_of(func), func.params, strict=True) if tirx.is_buffer_var(p)
    }
    try:
        declared = {x: [as_formula(size) for size in p.shape] for x, p in tensors.items()}
    except Varies:
        raise InputError(f"a shape in {name} is no plain formula of its extents") from None
    arrays = {x: np.shape(array) for x, array in given.items() if x in tensors}
    settled = settle(declared, shapes, arrays, typical, has_batch=False)
    kinds = {str(var.name): str(var.ty) for var in variables}
    own = {
        x.name: tvm.ir.Var(_variable(settled.dimensions, x).name, kinds[x.name])
        for x in settled.dimensions
    }
    values = {var: evaluate(settled.meanings[str(var.name)], own, IN_TIR) for var in variables}
    return RangedKernel(substituted_in(func, values), settled.dimensions, settled.shapes)


def _variable(dimensions: tuple[Dimension, ...], x: Dimension) -> Variable:
    return Variable(dimensions.index(x), x.least, x.usual, x.most)
