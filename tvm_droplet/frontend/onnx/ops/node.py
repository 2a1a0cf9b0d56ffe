"""The table of converters, and what each is given of one ONNX node."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map, onnx_input

from ....shapes.sizes import (
    Extent,
    Size,
    Variable,
    Varies,
    expression_of,
    size_of,
    straightened,
    varies,
)
from ..counts import Counts

STOCK = _get_convert_map()

#: A value of the graph. The results of arithmetic on sizes are still formulas.
Operand: TypeAlias = relax.Expr | Counts


class DependsOnData(Exception):
    """The inputs' shapes do not tell the shape of the node's result."""

    def __init__(self, what: str = "its output's shape", on: str = "data") -> None:
        super().__init__(f"{what} depends on {on}")


class Mismatch(Exception):
    """Its two arguments are sizes that must be equal, and nothing says that they are."""


@dataclass(frozen=True)
class Node:
    """An ONNX node whose inputs are converted. An input that is left out reads as None."""

    operator: str
    domain: str
    builder: relax.BlockBuilder
    operands: list[Operand | None]
    attributes: dict[str, Any]
    opset: int
    #: Tells the importer that a value indexes a table of some length.
    note_index: Callable[[relax.Expr, int], None]
    #: Another ONNX operator, as in ``apply("Conv", x, w, group=2)``. Constants are folded.
    apply: Callable[..., relax.Expr]
    #: The outputs of a subgraph, from the values that it reads.
    run: Callable[[onnx.GraphProto, Mapping[str, Operand]], list[Operand]]
    #: The same by ONNX Runtime, for any node and on arrays. `None` if it cannot.
    evaluate: Callable[[onnx.NodeProto, Mapping[str, np.ndarray]], list | None]
    #: What its subgraphs read from around them.
    captured: Mapping[str, Operand]
    #: Those of the model's dimensions that have ranges.
    variables: Sequence[Variable]
    #: Tells the importer that a branch is taken by the sizes, where this formula is 1.
    note_condition: Callable[[Size], None]
    #: Whether its inputs were float16, and have been cast to float32.
    is_widened: bool = False

    @cached_property
    def inputs(self) -> list[relax.Expr]:
        """All its operands as tensors."""
        return [self.optional(position) for position in range(len(self.operands))]

    @property
    def is_varying(self) -> bool:
        """Whether the shape or the content of an operand depends on the sizes of a call."""
        given = [operand for operand in self.operands if operand is not None]
        return any(isinstance(x, Counts) or varies(x.ty.shape) for x in given)

    def stock(self, inputs: list[relax.Expr], attributes: Mapping[str, object]) -> relax.Expr:
        """TVM's own converter of this operator."""
        converter = STOCK[self.operator].get_converter(self.opset)
        result = converter(self.builder, onnx_input(inputs), attributes, [{}, {}])
        return self.builder.normalize(result) if isinstance(result, relax.Expr) else result

    def emit(self, value: relax.Expr) -> relax.Expr:
        """Give it a name and a type."""
        return self.builder.emit(value)

    def reshape(self, value: relax.Expr, shape: Sequence[Extent]) -> relax.Expr:
        """TVM works out a size of -1 at once, from a type that a new expression lacks."""
        value = self.builder.normalize(value)
        shape = filled_in(shape, shape_of(value)) if varies(value.ty.shape) else shape
        return self.builder.normalize(relax.op.reshape(value, list(shape)))

    def size(self, extent: Extent) -> relax.Expr:
        """As a tensor of one int64."""
        return Counts(extent).expression if varies([extent]) else constant(extent, "int64")

    def steps(self, count: Extent, start: Extent = 0, step: Extent = 1) -> relax.Expr:
        """So many evenly spaced int64."""
        if not varies([count, start, step]):
            return constant(int(start) + int(step) * np.arange(int(count)), "int64")

        def steps(count: tirx.Expr, start: tirx.Expr, step: tirx.Expr) -> te.Tensor:
            return te.compute([count], lambda i: start + i * step, name="steps")

        return self.builder.emit_te(steps, *map(expression_of, (count, start, step)))

    def optional(self, position: int) -> relax.Expr | None:
        """One operand as a tensor. For formulas, that takes a kernel which writes them."""
        operand = self._operand(position)
        return operand.expression if isinstance(operand, Counts) else operand

    @property
    def data(self) -> relax.Expr:
        """The first operand as a tensor."""
        return self.optional(0)

    def extents(self, position: int, default: Iterable[Extent] = ()) -> list[Extent]:
        """An operand that holds sizes or places, which are numbers or formulas of the ranges."""
        if (operand := self._operand(position)) is None:
            return list(default)
        if isinstance(operand, Counts) and operand.are_whole:
            return list(operand.array.flat)
        if (known := constant_of(operand)) is None:
            if self.variables:
                raise DependsOnData(on="data, or on a size in a way that is no formula")
            raise DependsOnData
        if known.dtype.kind == "f" and (known != np.trunc(known)).any():
            raise Varies
        return [int(x) for x in known.flat]

    def _operand(self, position: int) -> relax.Expr | Counts | None:
        return self.operands[position] if position < len(self.operands) else None

    def padded_inputs(self, count: int) -> list[relax.Expr]:
        if any(value is not None for value in self.operands[count:]):
            raise ValueError(f"only its first {count} inputs are supported")
        return [self.optional(position) for position in range(count)]

    def setting(self, position: int, default: object = None) -> Any:
        """An input that decides a shape, as a Python number or list."""
        if (value := self.optional(position)) is None:
            return default
        if (known := constant_of(value)) is None:
            raise DependsOnData
        return known.tolist()

    def require_defaults(self, **defaults: object) -> None:
        for name, default in defaults.items():
            if self.attributes.get(name, default) != default:
                raise ValueError(f"its attribute {name} is not supported")

    @property
    def output_count(self) -> int:
        return int(self.attributes["tvm_custom"]["num_outputs"])


#: What a converter gives. Sizes come as `Counts`, or as an array if none of them varies.
Result: TypeAlias = relax.Expr | Counts | np.ndarray
Converter = Callable[[Node], Result | list[Result]]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    """A name stands for that operator in any domain, unless it is written ``domain.name``."""

    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, function))
        return function

    return register


def shape_of(value: relax.Expr) -> list[Extent]:
    return [size_of(size) for size in value.ty.shape]


def filled_in(shape: Sequence[Extent], old: Sequence[Extent]) -> list[Extent]:
    """With the size for any -1 that keeps the elements of an `old` shape."""
    left, divisors = list(old), [size for size in shape if size != -1]
    for size in list(divisors):  # also where such a factor is 0
        if size in left:
            left.remove(size)
            divisors.remove(size)
    if -1 in shape:
        rest = straightened(math.prod(left) // math.prod(divisors))
        shape = [rest if size == -1 else size for size in shape]
    if math.prod(shape) != math.prod(old):
        if varies([*shape, *old]):
            raise Varies
        raise ValueError(f"a tensor of shape {old} cannot take the shape {shape}")
    return list(shape)


def constant_of(value: relax.Expr | None) -> np.ndarray | None:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def constant(content: object, dtype: str) -> relax.Expr:
    # Unless it is told the type, relax.const narrows 64 bits to 32.
    return relax.const(np.asarray(content, dtype, order="C"), dtype)


def constant_like(value: relax.Expr, content: object) -> relax.Expr:
    return constant(content, str(value.ty.dtype))


def sliced(value: relax.Expr, axis: int, start: Extent, stop: Extent, step: int = 1) -> relax.Expr:
    return relax.op.strided_slice(value, [axis], [start], [stop], [step])


def along(axis: int, rank: int) -> list[int]:
    """The shape in which a vector broadcasts along one axis."""
    return [-1] + [1] * (rank - axis % rank - 1)
