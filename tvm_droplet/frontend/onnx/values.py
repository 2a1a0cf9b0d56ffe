"""What a name in a graph stands for while it is being imported."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias, TypeGuard

import numpy as np
import tvm
from tvm import relax

from ...shapes.sizes import is_ranged
from .counts import Counts
from .ops.node import constant, constant_of, shape_of


class Stored:
    """A constant that is read only when needed: it may be large, or of a type that TVM lacks."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self.read = read

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        return cls(lambda: array)

    @cached_property
    def expression(self) -> relax.Expr:
        array = self.read()
        return constant(array, array.dtype.name)


#: None stands for an input that is left out.
Value: TypeAlias = Stored | Counts | relax.Expr | None


def expression_of(value: Value) -> relax.Expr:
    return value.expression if isinstance(value, Stored | Counts) else value


def is_known(value: Value) -> bool:
    return isinstance(value, Stored | tvm.ir.GenericConst)


def sample_of(value: Value) -> np.ndarray:
    """A constant's content, or else ones."""
    if isinstance(value, Stored):
        return value.read()
    if not is_tensor(value):
        raise TypeError("only a tensor has a sample")
    known = constant_of(value)
    return np.ones(shape_of(value), str(value.ty.dtype)) if known is None else known


def is_tensor(value: Value) -> TypeGuard[relax.Expr]:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def is_static(kind: tvm.ir.Type) -> bool:
    if isinstance(kind, relax.TupleType):
        return all(map(is_static, kind.fields))
    if isinstance(kind, relax.TensorType):
        return isinstance(kind.shape, relax.ShapeExpr) and all(
            isinstance(size, tvm.tirx.IntImm) for size in kind.shape
        )
    return True


def is_varying(value: Value) -> bool:
    """Whether its shape, or its content as `Counts`, depends on the dimensions with ranges."""
    if isinstance(value, Counts):
        return True
    if not is_tensor(value) or not isinstance(shape := value.ty.shape, relax.ShapeExpr):
        return False
    open_sizes = [size for size in shape if not isinstance(size, tvm.tirx.IntImm)]
    return bool(open_sizes) and all(map(is_ranged, open_sizes))


def known_if_empty(value: Value) -> Value:
    """So whatever is computed from empty tensors alone is folded, and no kernel loops over one."""
    if is_tensor(value) and is_static(value.ty) and 0 in shape_of(value):
        return Stored.of(np.zeros(shape_of(value), str(value.ty.dtype)))
    return value
