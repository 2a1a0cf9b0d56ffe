"""Scan and Loop."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, Size, larger
from ..counts import Counts
from ..refusal import Refusal
from .node import DependsOnData, Node, Operand, constant, constant_of, converts, shape_of
from .outlining import Values, as_tensor
from .repetition import Irregular, repeat, row
from .step_counts import counted_steps

_MOST_COPIES = 64  # of a body whose shapes differ from step to step
_ENDLESS = (1 << 31) - 1  # exporters write this or more for "until the condition fails"


@converts("Scan")
def _scan(node: Node) -> relax.Expr:
    if node.opset < 9:
        return _scan_of_batches(node)
    split = len(node.inputs) - node.attributes["num_scan_inputs"]

    def setting(name: str, position: int) -> int:
        return node.attributes[name][position] if name in node.attributes else 0

    sequences = []
    for position, x in enumerate(node.inputs[split:]):
        x = _moved(node, x, setting("scan_input_axes", position), 0)
        sequences.append(
            node.emit(op.flip(x, 0)) if setting("scan_input_directions", position) else x
        )

    def step(number: relax.Expr, states: Values, given: list) -> tuple[Values, Values]:
        rows = [node.emit(row(x, number)) for x in given[: len(sequences)]]
        results = _body(node, [*states, *rows], given[len(sequences) :])
        return results[:split], results[split:]

    count, given = shape_of(sequences[0])[0], [*sequences, *node.captured.values()]
    results, outputs = repeat(node, count, step, node.inputs[:split], given)
    for position, y in enumerate(outputs):
        y = node.emit(op.flip(y, 0)) if setting("scan_output_directions", position) else y
        results.append(_moved(node, y, 0, setting("scan_output_axes", position)))
    return relax.Tuple(results)


def _scan_of_batches(node: Node) -> relax.Expr:
    """In opset 8 all its tensors have a batch as their first axis."""
    lengths, *batches = node.inputs
    if lengths is not None or int(shape_of(batches[0])[0]) > _MOST_COPIES:
        raise ValueError(f"in opset 8 it takes no lengths, and batches of up to {_MOST_COPIES}")
    settings = dict(node.attributes)
    if "directions" in settings:
        settings["scan_input_directions"] = settings["directions"]
    samples = []
    for sample in range(int(shape_of(batches[0])[0])):
        own = [node.emit(row(x, constant(sample, "int64"))) for x in batches]
        results: relax.Tuple = _scan(replace(node, operands=own, attributes=settings, opset=9))
        samples.append(results.fields)
    return relax.Tuple([_stacked(parts) for parts in zip(*samples, strict=True)])


@converts("Loop")
def _loop(node: Node) -> relax.Expr:
    """One body for all steps if it can be, and else a copy for each, in which more is constant."""
    limit, has_known_limit = _limit_of(node), not _has_data(node.operands[0])
    steps = counted_steps(node, limit) if has_known_limit else None
    most, obstacle = limit if steps is None else steps, "it has too many"
    forms = [_counted, _conditional] if isinstance(most, int) else [_conditional]
    for form in forms if most not in (0, 1) or _has_data(node.operands[1]) else ():
        try:
            return relax.Tuple(form(node, most, steps is not None))
        except (Refusal, DependsOnData, Irregular) as error:
            obstacle = str(error)
    if has_known_limit and not isinstance(most, Size) and (copies := _unrolled(node, most)):
        return relax.Tuple(copies)
    raise ValueError(f"its steps can neither be copied nor share one body: {obstacle}")


def _limit_of(node: Node) -> Extent | None:
    if node.operands[0] is None or _has_data(node.operands[0]):
        return None
    (limit,) = node.extents(0)
    return None if isinstance(limit, int) and limit >= _ENDLESS else larger(limit, 0)


def _has_data(value: Operand | None) -> bool:
    return not (value is None or isinstance(value, Counts) or constant_of(value) is not None)


def _holds(condition: Operand | None) -> bool | None:
    """`None` if only the call can tell."""
    known = np.True_ if condition is None else constant_of(condition)
    return None if known is None else bool(known.item())


def _counted(node: Node, steps: Extent | None, takes_all: bool) -> Values:
    """Unless it is known that it `takes_all` those steps, its condition must be a constant."""
    states = node.inputs[2:]

    def step(number: relax.Expr, before: Values, given: list) -> tuple[Values, Values]:
        goes_on, *results = _body(node, [number, constant(True, "bool"), *before], given)
        if not takes_all and not (_holds(node.operands[1]) and _holds(goes_on)):
            raise Irregular("it may end early")
        return results[: len(states)], results[len(states) :]

    last, outputs = repeat(node, steps, step, states, list(node.captured.values()))
    return [*last, *outputs]


def _conditional(node: Node, limit: Extent | None, takes_all: bool) -> Values:
    """A count that is data becomes a part of the condition."""
    _, condition, *states = node.padded_inputs(len(node.operands))
    if node.output_count > len(states) and not takes_all:
        raise DependsOnData("the number of outputs that it collects")
    count = node.emit(op.reshape(node.data, [])) if _has_data(node.operands[0]) else None

    def goes_on(holds: relax.Expr, done: relax.Expr, count: relax.Expr | None) -> relax.Expr:
        holds = op.reshape(holds, [])
        return holds if count is None else op.logical_and(holds, op.less(done, count))

    def step(number: relax.Expr, before: Values, given: list) -> tuple[Values, Values]:
        holds, *results = _body(node, [number, constant(True, "bool"), *before[1:]], given[1:])
        holds = goes_on(holds, op.add(number, constant(1, "int64")), given[0])
        return [holds, *results[: len(states)]], results[len(states) :]

    condition = constant(True, "bool") if condition is None else condition
    states_and_condition = [goes_on(condition, constant(0, "int64"), count), *states]
    given = [count, *node.captured.values()]
    last, outputs = repeat(node, limit, step, states_and_condition, given, is_conditional=True)
    return [*last[1:], *outputs]


def _unrolled(node: Node, most: int | None) -> Values | None:
    """`None` if the copies would be too many, or data decides how many."""
    states, goes_on, outputs = node.inputs[2:], _holds(node.operands[1]), list[Values]()
    while goes_on and len(outputs) != most:
        if len(outputs) == _MOST_COPIES:
            return None
        inputs = [constant(len(outputs), "int64"), constant(True, "bool"), *states]
        condition, *results = _body(node, inputs, list(node.captured.values()))
        states, goes_on = results[: len(states)], _holds(condition)
        outputs.append(results[len(states) :])
    if goes_on is None and len(outputs) != most:
        return None
    if not outputs and node.output_count > len(states):
        raise ValueError("it collects the outputs of no steps")
    return [*states, *map(_stacked, zip(*outputs, strict=True))]


def _body(node: Node, inputs: Sequence[relax.Expr], captured: Sequence[Operand]) -> Values:
    graph = node.attributes["body"]
    scope = dict(zip(node.captured, captured, strict=True))
    scope.update(zip((value.name for value in graph.input), inputs, strict=False))
    return list(map(as_tensor, node.run(graph, scope)))


def _stacked(parts: Sequence[relax.Expr]) -> relax.Expr:
    return op.concat([op.expand_dims(part, 0) for part in parts])


def _moved(node: Node, x: relax.Expr, source: int, destination: int) -> relax.Expr:
    order = list(range(x.ty.ndim))
    order.insert(destination % x.ty.ndim, order.pop(source))
    return x if order == sorted(order) else node.emit(op.permute_dims(x, order))
