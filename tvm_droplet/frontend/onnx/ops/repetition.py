"""A step that is repeated many times, and compiled once.

Relax has no loop, and its recursion uses the machine's stack. So the step is a function, which
another calls 16 times, which a third calls 16 times, and so on. TVM's virtual machine makes all
those calls, and our own runtime runs one loop instead: see `graph.repeats`. Where the count is
known only in the call, there is no such chain, and only our runtime can run it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import tvm
from tvm import relax
from tvm.relax import op

from ....graph.repeats import Repeats, with_repeats
from ....shapes.sizes import Extent
from .node import Node, Operand, constant, shape_of
from .outlining import Closure, Values, outlined, results_of

_FAN_OUT = 16

#: From the step's number, the states and the given values: the next states, and the outputs.
Step = Callable[[relax.Expr, Values, list], tuple[Values, Values]]


class Irregular(Exception):
    """The steps differ from each other."""


def repeat(
    node: Node,
    count: Extent | None,
    step: Step,
    states: Values,
    given: Sequence[Operand | None],
    *,
    is_conditional: bool = False,
) -> tuple[Values, Values]:
    """The last states, and each output of all steps, stacked.

    The step may read nothing else from around it but constants. If it `is_conditional`, the first
    state is a truth value, and it ends once that is false.
    """
    builder, closure = node.builder, Closure(node, given)
    carried = [constant(0, "int64"), *map(builder.normalize, states)]
    arguments, split = [*carried, *closure.arguments], len(carried)
    repeats = Repeats(count, split, is_conditional)

    def once(parameters: Values) -> Values:
        number, *before = parameters[:split]
        after, outputs = step(number, before, closure.inside(parameters[split:]))
        after = [op.add(number, constant(1, "int64")), *after]
        after = [_like(builder, *pair) for pair in zip(after, carried, strict=True)]
        return [
            *after,
            *(op.reshape(y, [1, *shape_of(y)]) for y in map(builder.normalize, outputs)),
        ]

    def chained(times: int, values: Values) -> Values:
        parts, state, size = [], values[:split], 1
        while size * _FAN_OUT < times:
            size *= _FAN_OUT
        for done in range(0, times, size):
            results = results_of(builder, several(min(size, times - done)), state + values[split:])
            state = results[:split]
            parts.append(results[split:])
        return [*state, *(builder.emit(op.concat(list(p))) for p in zip(*parts, strict=True))]

    @cache
    def several(times: int) -> tvm.ir.GlobalVar:
        if times == 1:
            return outlined(node, "steps_1", arguments, once)
        return marked(f"steps_{times}", partial(chained, times), Repeats(times, split))

    def sign(values: Values) -> Values:
        """It names the step, and has the types of all of them."""
        results = results_of(builder, several(1), values)
        shapes = [relax.ShapeExpr([count, *shape_of(y)[1:]]) for y in results[split:]]
        pairs = zip(shapes, results[split:], strict=True)
        stacks = (op.builtin.alloc_tensor(shape, str(y.ty.dtype), 0) for shape, y in pairs)
        return [*results[:split], *stacks]

    def marked(name: str, body: Callable[[Values], Values], own: Repeats) -> tvm.ir.GlobalVar:
        function = outlined(node, name, arguments, body)
        builder.update_func(function, with_repeats(builder.get()[function], own))
        return function

    if isinstance(count, int) and not is_conditional:
        results = results_of(builder, several(count), arguments)
    else:
        results = results_of(builder, marked("steps", sign, repeats), arguments)
    return results[1:split], results[split:]


def row(sequence: relax.Expr, number: relax.Expr) -> relax.Expr:
    return op.take(sequence, number, 0, mode="clip")


def _like(builder: relax.BlockBuilder, new: relax.Expr, state: relax.Expr) -> relax.Expr:
    new = builder.emit(new)
    if shape_of(new) != shape_of(state) or str(new.ty.dtype) != str(state.ty.dtype):
        raise Irregular("the shapes of its states change")
    return new if str(shape_of(new)) == str(shape_of(state)) else op.reshape(new, shape_of(state))
