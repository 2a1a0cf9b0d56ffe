"""A branch or a loop's step as a function of its own.

The graph passes see only the bindings at the top of a function. A program writes these functions
out in their place again.
"""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from ....graph.instances import CARRIER
from ....graph.origins import graphs_of
from ..counts import Counts
from .node import Node, Operand

Values = list[relax.Expr]


class Closure:
    """What a function reads from around it. Constants and formulas need no parameter."""

    def __init__(self, node: Node, given: Sequence[Operand | None]) -> None:
        self._given = given
        is_free = Counts | tvm.ir.GenericConst | None
        self._passed = [at for at, x in enumerate(given) if not isinstance(x, is_free)]
        self.arguments: Values = [node.builder.normalize(given[at]) for at in self._passed]
        if node.variables:  # it is never read, and so gets no memory
            by_name = sorted(node.variables, key=lambda x: x.var.name)  # as `with_carrier` has them
            sizes = relax.ShapeExpr([variable.var for variable in by_name])
            self.arguments.append(node.emit(relax.op.builtin.alloc_tensor(sizes, "float32", 0)))

    def inside(self, parameters: Values) -> list:
        """The same values, for a function that has these parameters for the `arguments`."""
        own = dict(zip(self._passed, parameters, strict=False))
        return [own.get(at, value) for at, value in enumerate(self._given)]


def outlined(
    node: Node, name: str, arguments: Values, body: Callable[[Values], Values]
) -> tvm.ir.GlobalVar:
    """The `arguments` end with those of a `Closure`."""
    builder, names = node.builder, [f"x{i}" for i in range(len(arguments))]
    if node.variables:
        names[-1] = CARRIER
    parameters = [relax.Var(own, value.ty) for own, value in zip(names, arguments, strict=True)]
    with builder.function(name, parameters, private=True):
        results = relax.Tuple([])
        try:
            results = builder.normalize(relax.Tuple(body(parameters)))
        finally:  # the builder is of no more use with a function left open
            function = builder.emit_func_output(results)
    return function


def with_public_functions(mod: tvm.IRModule) -> tvm.IRModule:
    """The graph passes inline private ones. Those of an attempt that was given up are dropped."""
    if len(list(graphs_of(mod))) == 1:
        return mod
    mod = relax.transform.DeadCodeElimination()(mod)
    for name, func in list(graphs_of(mod)):
        mod[name] = func.with_attr("global_symbol", name.name_hint)
    return mod


def results_of(
    builder: relax.BlockBuilder, function: tvm.ir.GlobalVar, arguments: Values
) -> Values:
    call = builder.emit(relax.Call(function, arguments))
    return [builder.emit(call[i]) for i in range(len(call.ty.fields))]


def as_tensor(value: Operand) -> relax.Expr:
    return value.expression if isinstance(value, Counts) else value
