"""How many steps a Loop takes, where counters decide that, and no data."""

from collections.abc import Mapping
from typing import TypeGuard

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....shapes.sizes import Extent, Size, value_at
from ..counts import Counts
from ..graphs import needed_for, read_by
from .node import Node, Operand, constant_of

_MOST_COUNTED = 1 << 20


def counted_steps(node: Node, limit: Extent | None) -> Extent | None:
    """`None` if data decides. Where sizes vary, it is a formula that the loop itself reads.

    That formula is tried at three sizes only, so the library still tests the condition.
    """
    counters = _counters_alone(node)
    outer = dict(zip(("condition", *_state_names(node)), node.operands[1:], strict=True))
    known = {name: {**node.captured, **outer}[name] for name in read_by(counters)[1:]}
    if not all(constant_of(x) is not None or _is_formula(x) for x in known.values()):
        return None
    formulas = [x for value in known.values() if _is_formula(value) for x in value.array.flat]
    points = [
        {x.name: getattr(x, end) for x in node.variables} for end in ("least", "usual", "most")
    ]
    counts = [_steps_at(node, counters, known, limit, point) for point in points]
    for count in counts[0], limit, *formulas:
        if count is not None and counts == [value_at(count, point) for point in points]:
            return count
    return None


def _state_names(node: Node) -> list[str]:
    return [f"first {value.name}" for value in node.attributes["body"].input[2:]]


def _counters_alone(node: Node) -> onnx.NodeProto:
    """The loop with only those states that its condition depends on. It collects its numbers."""
    body, count = node.attributes["body"], len(node.operands) - 2
    kept: list[int] = []
    while True:
        outputs = [body.output[0], *(body.output[1 + at] for at in kept)]
        nodes = needed_for((value.name for value in outputs), body)
        read = {*(name for x in nodes for name in read_by(x)), *(x.name for x in outputs)}
        if kept == (needed := [at for at in range(count) if body.input[2 + at].name in read]):
            break
        kept = needed
    nodes.append(helper.make_node("Identity", [body.input[0].name], ["its number"]))
    outputs.append(helper.make_tensor_value_info("its number", TensorProto.INT64, None))
    inputs = [*body.input[:2], *(body.input[2 + at] for at in kept)]
    stored = [tensor for tensor in body.initializer if tensor.name in read]
    graph = helper.make_graph(nodes, "counters", inputs, outputs, stored)
    states = [_state_names(node)[at] for at in kept]
    condition = "" if node.operands[1] is None else "condition"
    results = [*(f"last {name}" for name in states), "numbers"]
    return helper.make_node("Loop", ["limit", condition, *states], results, body=graph)


def _steps_at(
    node: Node,
    counters: onnx.NodeProto,
    known: Mapping[str, Operand],
    limit: Extent | None,
    point: Mapping[str, int],
) -> int | None:
    def array(value: Operand) -> np.ndarray:
        if not isinstance(value, Counts):
            return np.asarray(constant_of(value))
        numbers = [value_at(x, point) if isinstance(x, Size) else x for x in value.array.flat]
        return np.reshape(numbers, value.array.shape).astype(value.dtype)

    most = _MOST_COUNTED if limit is None else min(value_at(limit, point), _MOST_COUNTED)
    arrays = {name: array(value) for name, value in known.items()}
    results = node.evaluate(counters, {"limit": np.array(most), **arrays})
    return len(results[-1]) if results and len(results[-1]) < _MOST_COUNTED else None


def _is_formula(value: Operand | None) -> TypeGuard[Counts]:
    return isinstance(value, Counts) and value.are_whole
