"""The table of converters, and what each is given of one ONNX node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax


@dataclass(frozen=True)
class Node:
    """An ONNX node whose inputs are converted. An input that is left out reads as None."""

    operator: str
    builder: relax.BlockBuilder
    inputs: list[Any]
    attributes: dict[str, Any]
    opset: int
    #: TVM's own converter of this operator, for other inputs and attributes.
    stock: Callable[[list[Any], dict[str, Any]], relax.Expr]
    #: Tells the importer that a value indexes a table of some length.
    note_index: Callable[[relax.Expr, int], None]
    #: For a node in a branch, which is computed either way.
    is_taken: relax.Expr | None

    def unless_skipped(self, value: relax.Expr, harmless: int) -> relax.Expr:
        """An index or a divisor must not raise in a branch that is not taken."""
        if self.is_taken is None or constant_of(value) is not None:
            return value
        return self.builder.emit(
            relax.op.where(self.is_taken, value, constant_like(value, harmless))
        )

    def optional(self, position: int) -> relax.Expr | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def output_count(self) -> int:
        return int(self.attributes["tvm_custom"]["num_outputs"])


Converter = Callable[[Node], relax.Expr]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, function))
        return function

    return register


def shape_of(value: relax.Expr) -> list[int]:
    return [int(size) for size in value.ty.shape]


def constant_of(value: relax.Expr | None) -> np.ndarray | None:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def constant(content: Any, dtype: str) -> relax.Expr:
    # Unless it is told the type, relax.const narrows 64 bits to 32.
    return relax.const(np.asarray(content, dtype, order="C"), dtype)


def constant_like(value: relax.Expr, content: Any) -> relax.Expr:
    return constant(content, str(value.ty.dtype))
