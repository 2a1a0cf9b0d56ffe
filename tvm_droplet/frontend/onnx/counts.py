"""Shape arithmetic on sizes that vary. It is done on formulas, so none of it is left for a call."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import helper
from tvm import relax, te, tirx

from ...loops.code import unravelled
from ...shapes.sizes import Extent, Size, Varies, expression_of, is_at_most, larger, smaller

_LARGEST = 64  # elements; anything larger is no shape
#: They move the elements of their first input, or of all.
_MOVES = {
    *("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}
_JOINS = {"Concat"}
#: A node's inputs or outputs. One that is left out is None.
Arrays = list[np.ndarray | None]
#: Runs the node on plain arrays, if ONNX Runtime can.
_Evaluate = Callable[[Arrays], Arrays | None]
#: An array of objects, or what to make one of.
_Extents: TypeAlias = np.ndarray | Sequence[Extent] | Extent


class Counts:
    """A small tensor of whole numbers, of which some are formulas of the dimensions."""

    def __init__(self, array: _Extents, dtype: str = "int64") -> None:
        self.array, self.dtype = _objects(array), dtype

    @property
    def expression(self) -> relax.Expr:
        """A kernel that writes them, for the nodes that compute with them as data."""
        shape = self.array.shape

        def sizes(*values: tirx.Expr) -> te.Tensor:
            def element(*i: tirx.Var) -> tirx.Expr:
                value = values[0]
                for position, other in enumerate(values[1:], start=1):
                    place = unravelled(position, shape)
                    value = tirx.Select(tirx.all(*map(tirx.EQ, i, place)), other, value)
                return value.astype(self.dtype)

            return te.compute(list(map(expression_of, shape)), element, name="sizes")

        return relax.BlockBuilder.current().emit_te(sizes, *map(expression_of, self.array.flat))


def counted(array: _Extents, dtype: str) -> Counts | np.ndarray:
    """A plain array, if none of them varies."""
    array = _objects(array)
    has_formulas = any(isinstance(x, Size) for x in array.flat)
    return Counts(array, dtype) if has_formulas else array.astype(dtype)


def folded(
    operator_name: str,
    attributes: dict[str, Any],
    inputs: Sequence[Counts | np.ndarray | None],
    evaluate: _Evaluate,
) -> Sequence[Counts | np.ndarray] | None:
    """A node's results, if they are such numbers too."""
    if any(isinstance(x, np.ndarray) and x.size > _LARGEST for x in inputs):
        return None
    try:
        if operator_name in _MOVES | _JOINS:
            return _moved(inputs, len(inputs) if operator_name in _JOINS else 1, evaluate)
        operands = [_whole(x) for x in inputs if x is not None]
        dtype = str(inputs[-1 if operator_name == "Where" else 0].dtype)  # type: ignore[union-attr]
        if operator_name == "Cast":
            dtype = helper.tensor_dtype_to_np_dtype(attributes["to"]).name
            is_exact = dtype in ("int32", "int64", "float32", "float64")
            return [counted(operands[0], dtype)] if is_exact else None
        if operator_name == "ReduceProd" and operands[0].ndim == 1:
            shape = [1] if attributes.get("keepdims", 1) else []
            return [counted(_objects(math.prod(operands[0])).reshape(shape), dtype)]
        if operator_name == "Div" and "float" in dtype:
            return [counted(_each(_exact_quotient, operands), dtype)]
        if rule := _COMPARISONS.get(operator_name):
            return [counted(_each(rule, operands), "bool")]
        if rule := _ARITHMETIC.get(operator_name):
            return [counted(_each(rule, operands), dtype)]
    except Varies:
        pass
    return None


def _moved(
    inputs: Sequence[Any], count: int, evaluate: _Evaluate
) -> Sequence[Counts | np.ndarray] | None:
    """ONNX Runtime moves the places in a list of all elements."""
    if any(isinstance(x, Counts) for x in inputs[count:]):
        return None
    table: list[Extent] = []
    places = []
    for array in (x.array if isinstance(x, Counts) else _whole(x) for x in inputs[:count]):
        places.append(np.arange(len(table), len(table) + array.size).reshape(array.shape))
        table += array.flat
    results = evaluate([*places, *inputs[count:]])
    moved = [x for x in results or () if x is not None and x.size <= _LARGEST]
    if results is None or len(moved) < len(results):
        return None
    return [counted(_objects(table)[x], str(inputs[0].dtype)) for x in moved]


def _objects(values: _Extents) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values.astype(object)
    if isinstance(values, Sequence):
        return np.fromiter(values, object)
    return np.fromiter([values], object).reshape(())


def _whole(value: Counts | np.ndarray) -> np.ndarray:
    if isinstance(value, Counts):
        return value.array
    if value.dtype.kind not in "iub" and not (np.isfinite(value) & (value % 1 == 0)).all():
        raise Varies
    return value.astype("int64").astype(object)


def _each(rule: Callable[..., Extent], operands: list[np.ndarray]) -> np.ndarray:
    arrays = np.broadcast_arrays(*operands)
    values = [rule(*items) for items in zip(*(array.flat for array in arrays), strict=True)]
    return _objects(values).reshape(arrays[0].shape)


def _unsigned(rule: Callable[[Extent, Extent], Extent]) -> Callable[[Extent, Extent], Extent]:
    """ONNX and Python round alike where nothing is negative."""

    def checked(a: Extent, b: Extent) -> Extent:
        if not (is_at_most(0, a) and is_at_most(1, b)):
            raise Varies
        return rule(a, b)

    return checked


def _exact_quotient(a: Extent, b: Extent) -> Extent:
    if _unsigned(operator.mod)(a, b) != 0:
        raise Varies
    return a // b


def _are_equal(a: Extent, b: Extent) -> bool:
    return bool(a == b or not (a < b or a > b))


_COMPARISONS: dict[str, Callable[..., Extent]] = {
    **{"Equal": _are_equal, "Less": operator.lt, "LessOrEqual": operator.le},
    **{"Greater": operator.gt, "GreaterOrEqual": operator.ge},
}
_ARITHMETIC: dict[str, Callable[..., Extent]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg},
    **{"Div": _unsigned(operator.floordiv), "Mod": _unsigned(operator.mod)},
    **{"Floor": lambda x: x, "Ceil": lambda x: x, "Abs": lambda x: larger(x, -x)},
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Where": lambda condition, a, b: a if int(condition) else b,
}
