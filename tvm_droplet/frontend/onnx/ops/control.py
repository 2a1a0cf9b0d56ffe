"""The operators that run a subgraph."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from ..refusal import Refusal
from .node import DependsOnData, Node, constant, constant_of, converts, shape_of
from .repetition import Irregular, Values, repeat, row

_MOST_COPIES = 64  # of a body whose shapes differ from step to step
_MOST_STEPS = 1 << 31  # exporters write the largest integer for "until the condition fails"


@converts("If")
def _if(node: Node) -> relax.Expr:
    """Both branches are computed, and then one is chosen.

    TVM's memory plan for real branches uses storage after them that only one has allocated.
    """
    graphs = node.attributes["then_branch"], node.attributes["else_branch"]
    if (known := constant_of(node.inputs[0])) is not None:
        return relax.Tuple(node.run(graphs[not known.item()], node.captured, node.is_taken))
    condition, sides, faults = node.emit(op.reshape(node.inputs[0], [])), [], []
    for graph, is_taken in zip(graphs, (condition, op.logical_not(condition)), strict=True):
        if node.is_taken is not None:
            is_taken = op.logical_and(node.is_taken, is_taken)
        try:
            results = node.run(graph, node.captured, node.emit(is_taken))
            sides.append(relax.SeqExpr([], node.emit(relax.Tuple(results))))
        except Refusal as refusal:
            faults += refusal.faults
    if faults:
        raise Refusal(faults)
    return node.emit(relax.If(condition, *sides))


@converts("Scan")
def _scan(node: Node) -> relax.Expr:
    if node.opset < 9:
        raise ValueError("its form of opset 8 is not supported")
    split = len(node.inputs) - node.attributes["num_scan_inputs"]

    def setting(name: str, position: int) -> int:
        return node.attributes[name][position] if name in node.attributes else 0

    sequences = []
    for position, x in enumerate(node.inputs[split:]):
        x = _moved(node, x, setting("scan_input_axes", position), 0)
        sequences.append(
            node.emit(op.flip(x, 0)) if setting("scan_input_directions", position) else x
        )

    def step(number: relax.Expr, states: Values, given: Values) -> tuple[Values, Values]:
        rows = [node.emit(row(x, number)) for x in given[: len(sequences)]]
        results = _body(node, [*states, *rows], given[len(sequences) :])
        return results[:split], results[split:]

    count, given = int(shape_of(sequences[0])[0]), [*sequences, *_surroundings(node)]
    results, outputs = repeat(node.builder, count, step, node.inputs[:split], given)
    for position, y in enumerate(outputs):
        y = node.emit(op.flip(y, 0)) if setting("scan_output_directions", position) else y
        results.append(_moved(node, y, 0, setting("scan_output_axes", position)))
    return relax.Tuple(results)


@converts("Loop")
def _loop(node: Node) -> relax.Expr:
    limit, condition, *states = node.inputs
    if limit is not None and constant_of(limit) is None:
        raise DependsOnData("its number of steps")
    count = _MOST_STEPS if limit is None else np.ravel(node.setting(0))[0].item()
    count = count if _holds(condition) else 0

    def body(number: relax.Expr, states: Values, given: Values) -> tuple[bool, Values]:
        goes_on, *results = _body(node, [number, constant(True, "bool"), *states], given)
        return _holds(goes_on), results

    def step(number: relax.Expr, before: Values, given: Values) -> tuple[Values, Values]:
        goes_on, results = body(number, before, given)
        if not goes_on:
            raise Irregular("it ends early")
        return results[: len(states)], results[len(states) :]

    obstacle = "its count is not given"
    if 1 < count < _MOST_STEPS:
        try:
            last, outputs = repeat(node.builder, count, step, states, _surroundings(node))
            return relax.Tuple([*last, *outputs])
        except (Refusal, DependsOnData, Irregular) as error:
            obstacle = str(error)  # it may go once the step's number is a constant
    return relax.Tuple(_unrolled(node, count, body, states, obstacle))


def _unrolled(node: Node, count: int, body: Callable, states: Values, obstacle: str) -> Values:
    if count <= 0 and node.output_count > len(states):
        raise ValueError("it collects the outputs of no steps")
    outputs = []
    for number in range(count):
        if number == _MOST_COPIES:
            raise ValueError(
                f"its steps are too many to copy, and cannot share one body: {obstacle}"
            )
        goes_on, results = body(constant(number, "int64"), states, _surroundings(node))
        states = results[: len(states)]
        outputs.append([op.expand_dims(y, 0) for y in results[len(states) :]])
        if not goes_on:
            break
    return [*states, *(op.concat(list(parts)) for parts in zip(*outputs, strict=True))]


def _holds(condition: relax.Expr | None) -> bool:
    if condition is None:
        return True
    if (known := constant_of(condition)) is None:
        raise DependsOnData("its number of steps")
    return bool(known.item())


def _surroundings(node: Node) -> Values:
    return [node.is_taken, *node.captured.values()]


def _body(node: Node, inputs: Sequence[relax.Expr], surroundings: Values) -> Values:
    graph, (is_taken, *captured) = node.attributes["body"], surroundings
    scope = dict(zip(node.captured, captured, strict=True))
    scope.update(zip((value.name for value in graph.input), inputs, strict=False))
    return node.run(graph, scope, is_taken)


def _moved(node: Node, x: relax.Expr, source: int, destination: int) -> relax.Expr:
    order = list(range(x.ty.ndim))
    order.insert(destination % x.ty.ndim, order.pop(source))
    return x if order == sorted(order) else node.emit(op.permute_dims(x, order))
