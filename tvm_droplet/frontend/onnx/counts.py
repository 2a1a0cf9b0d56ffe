"""Shape arithmetic on sizes that vary. It is done on formulas, so none of it is left for a call."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import helper
from tvm import relax, te, tirx

from ...loops.code import unravelled
from ...shapes.sizes import Extent, Size, Varies, expression_of, is_at_most, larger, smaller
from .fractions import Tabulated, computed

_LARGEST = 64  # elements; anything larger is no shape
#: They move the elements of their first input, or of all.
_MOVES = {
    *("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}
_JOINS = {"Concat"}
_EXACT_TYPES = "int32", "int64", "float32", "float64"
#: A node's inputs or outputs. One that is left out is None.
Arrays = list[np.ndarray | None]
#: Runs the node on plain arrays, if ONNX Runtime can.
_Evaluate = Callable[[Arrays], Arrays | None]
#: An array of objects, or what to make one of.
_Extents: TypeAlias = np.ndarray | Sequence[Extent] | Extent


class Counts:
    """A small tensor of numbers, of which some follow from the dimensions.

    They are whole, unless they are `Tabulated` or floats beside such.
    """

    def __init__(self, array: _Extents, dtype: str = "int64") -> None:
        self.array, self.dtype = _objects(array), dtype

    @property
    def are_whole(self) -> bool:
        return not any(isinstance(x, float | Tabulated) for x in self.array.flat)

    @property
    def expression(self) -> relax.Expr:
        """A kernel that writes them, for the nodes that compute with them as data."""
        shape = self.array.shape
        if not self.are_whole:
            return self._looked_up()

        def sizes(*values: tirx.Expr) -> te.Tensor:
            def element(*i: tirx.Var) -> tirx.Expr:
                value = values[0]
                for position, other in enumerate(values[1:], start=1):
                    place = unravelled(position, shape)
                    value = tirx.Select(tirx.all(*map(tirx.EQ, i, place)), other, value)
                return value.astype(self.dtype)

            return te.compute(list(map(expression_of, shape)), element, name="sizes")

        return relax.BlockBuilder.current().emit_te(sizes, *map(expression_of, self.array.flat))

    def _looked_up(self) -> relax.Expr:
        table: list[float] = []
        places: list[Extent] = []
        for x in self.array.flat:
            x = Tabulated.of(x, self.dtype) if isinstance(x, Size) else x
            places.append(len(table) + (x.size - x.least if isinstance(x, Tabulated) else 0))
            table += x.values.tolist() if isinstance(x, Tabulated) else [x]
        indices = Counts(_objects(places).reshape(self.array.shape)).expression
        values = relax.const(np.array(table, self.dtype), self.dtype)
        return relax.BlockBuilder.current().emit(relax.op.take(values, indices, 0, mode="clip"))


def counted(array: _Extents, dtype: str) -> Counts | np.ndarray:
    """A plain array, if none of them varies."""
    array = _objects(array)
    has_formulas = any(isinstance(x, Size | Tabulated) for x in array.flat)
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
    with contextlib.suppress(Varies):
        if operator_name in _MOVES | _JOINS:
            return _moved(inputs, len(inputs) if operator_name in _JOINS else 1, evaluate)
    given = [x for x in inputs if x is not None]
    for arithmetic in _on_whole_numbers, _on_floats:
        with contextlib.suppress(Varies):
            return [arithmetic(operator_name, attributes, given)]
    return None


def _on_whole_numbers(
    operator_name: str, attributes: dict[str, Any], inputs: Sequence[Counts | np.ndarray]
) -> Counts | np.ndarray:
    operands, dtype = list(map(_whole, inputs)), str(inputs[-1].dtype)
    if operator_name == "Cast":
        dtype = helper.tensor_dtype_to_np_dtype(attributes["to"]).name
        if dtype == "bool":
            return counted(_each(lambda x: 1 - _are_equal(x, 0), operands), dtype)
        if dtype in _EXACT_TYPES:
            return counted(operands[0], dtype)
    if operator_name == "ReduceProd" and operands[0].ndim == 1:
        shape = [1] if attributes.get("keepdims", 1) else []
        return counted(_objects(math.prod(operands[0])).reshape(shape), str(inputs[0].dtype))
    if operator_name == "Div" and "float" in dtype:
        return counted(_each(_exact_quotient, operands), dtype)
    if rule := _TRUTHS.get(operator_name):
        return counted(_each(rule, operands), "bool")
    if rule := _ARITHMETIC.get(operator_name):
        return counted(_each(rule, operands), dtype)
    raise Varies


def _on_floats(
    operator_name: str, attributes: dict[str, Any], inputs: Sequence[Counts | np.ndarray]
) -> Counts | np.ndarray:
    given = result = str(inputs[0].dtype)
    function = _IN_FLOATS.get(operator_name)
    if operator_name == "Cast":
        result = helper.tensor_dtype_to_np_dtype(attributes["to"]).name
        function = operator.methodcaller("astype", result) if result in _EXACT_TYPES else None
    if function is None or given not in ("float32", "float64"):
        raise Varies
    return counted(_each(partial(computed, function, given), list(map(_numbers, inputs))), result)


def _moved(
    inputs: Sequence[Any], count: int, evaluate: _Evaluate
) -> Sequence[Counts | np.ndarray] | None:
    """ONNX Runtime moves the places in a list of all elements."""
    if any(isinstance(x, Counts) for x in inputs[count:]):
        return None
    table: list[Extent] = []
    places = []
    for array in map(_numbers, inputs[:count]):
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
    if not Counts(numbers := _numbers(value)).are_whole:
        raise Varies
    return numbers


def _numbers(value: Counts | np.ndarray) -> np.ndarray:
    if isinstance(value, Counts):
        return value.array
    plain = [int(x) if float(x).is_integer() else float(x) for x in value.flat]
    return np.fromiter(plain, object).reshape(value.shape)


def _each(rule: Callable[..., Any], operands: list[np.ndarray]) -> np.ndarray:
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


def _is_less(a: Extent, b: Extent) -> Extent:
    """A truth value is 0 or 1, which is a number where the ranges settle it."""
    return smaller(larger(b - a, 0), 1)


def _are_equal(a: Extent, b: Extent) -> Extent:
    return 1 - _is_less(a, b) - _is_less(b, a)


def chosen(condition: Extent, a: Extent, b: Extent) -> Extent:
    """The first where the truth value is 1, and else the second."""
    return b + condition * (a - b) if isinstance(condition, Size) else a if condition else b


_TRUTHS: dict[str, Callable[..., Extent]] = {
    "Equal": _are_equal,
    "Less": _is_less,
    "LessOrEqual": lambda a, b: _is_less(a, b + 1),
    "Greater": lambda a, b: _is_less(b, a),
    "GreaterOrEqual": lambda a, b: _is_less(b, a + 1),
    "Not": lambda x: 1 - x,
    "And": smaller,
    "Or": larger,
}
#: IEEE 754 defines every bit of these, so NumPy's results are ONNX Runtime's.
_IN_FLOATS: dict[str, Callable[..., np.ndarray]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Sqrt": np.sqrt},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint},
}
_ARITHMETIC: dict[str, Callable[..., Extent]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg},
    **{"Div": _unsigned(operator.floordiv), "Mod": _unsigned(operator.mod)},
    **{"Floor": lambda x: x, "Ceil": lambda x: x, "Abs": lambda x: larger(x, -x)},
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Where": chosen,
}
