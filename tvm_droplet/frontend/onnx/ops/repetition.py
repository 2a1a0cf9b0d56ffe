"""A step that is repeated many times, and compiled once.

Relax has no loop, and its recursion uses the machine's stack. So the step is a function, which
another calls 16 times, which a third calls 16 times, and so on. They are public, for the graph
passes inline private ones. TVM's virtual machine makes all those calls, and our own runtime runs
one loop instead: see `graph.repeats`.
"""

from collections.abc import Callable
from functools import cache, partial

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from ....graph.repeats import Repeats, with_repeats
from .node import constant

_FAN_OUT = 16

Values = list[relax.Expr]
#: From the step's number, the states and the given values: the next states, and the outputs.
Step = Callable[[relax.Expr, Values, Values], tuple[Values, Values]]


class Irregular(Exception):
    """The steps differ from each other."""


def repeat(
    builder: relax.BlockBuilder, count: int, step: Step, states: Values, given: Values
) -> tuple[Values, Values]:
    """The last states, and each output of all steps, stacked.

    The step may read nothing else from around it but constants.
    """
    passed = [i for i, x in enumerate(given) if not isinstance(x, tvm.ir.GenericConst | None)]
    carried = [constant(0, "int64"), *map(builder.normalize, states)]
    arguments = [*carried, *(builder.normalize(given[i]) for i in passed)]
    split = len(carried)

    def once(parameters: Values) -> Values:
        inside = dict(enumerate(given)) | dict(zip(passed, parameters[split:], strict=True))
        after, outputs = step(parameters[0], parameters[1:split], list(inside.values()))
        after = [builder.emit(x) for x in (op.add(parameters[0], constant(1, "int64")), *after)]
        if not tvm_ffi.structural_equal([x.ty for x in after], [x.ty for x in carried]):
            raise Irregular("the shapes of its states change")
        return [*after, *(op.expand_dims(output, 0) for output in outputs)]

    def chained(times: int, values: Values) -> Values:
        parts, state, size = [], values[:split], 1
        while size * _FAN_OUT < times:
            size *= _FAN_OUT
        for done in range(0, times, size):
            results = called(min(size, times - done), state + values[split:])
            state = results[:split]
            parts.append(results[split:])
        return [*state, *(builder.emit(op.concat(list(p))) for p in zip(*parts, strict=True))]

    def called(times: int, values: Values) -> Values:
        call = builder.emit(relax.Call(several(times), values))
        return [builder.emit(call[i]) for i in range(len(call.ty.fields))]

    @cache
    def several(times: int) -> tvm.ir.GlobalVar:
        body = once if times == 1 else partial(chained, times)
        function = _outlined(builder, f"steps_{times}", arguments, body)
        if times > 1:
            marked = with_repeats(builder.get()[function], Repeats(times, split))
            builder.update_func(function, marked)
        return function

    results = called(count, arguments) if count > 1 else chained(count, arguments)
    return results[1:split], results[split:]


def row(sequence: relax.Expr, number: relax.Expr) -> relax.Expr:
    return op.take(sequence, number, 0, mode="clip")


def _outlined(
    builder: relax.BlockBuilder,
    name: str,
    arguments: Values,
    body: Callable[[Values], Values],
) -> tvm.ir.GlobalVar:
    parameters = [relax.Var(f"x{i}", value.ty) for i, value in enumerate(arguments)]
    with builder.function(name, parameters, private=True):
        results = relax.Tuple([])
        try:
            results = builder.normalize(relax.Tuple(body(parameters)))
        finally:  # the builder is of no more use with a function left open
            function = builder.emit_func_output(results)
    public = builder.get()[function].with_attr("global_symbol", function.name_hint)
    builder.update_func(function, public)
    return function
