"""Rewrite a graph by rules that look back from a call to the calls before it."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from ..loops.loop_nest import nodes_of
from ..shapes.sizes import Extent, is_ranged, size_of, varies
from .instances import call_te
from .origins import graphs_of, origins_in
from .relax_graph import operator_of


class Found(NamedTuple):
    """The parts of a call. TVM's own object cannot be tested for truth."""

    op: Any
    args: Any
    attrs: Any
    ty: Any


class Graph:
    """The part that is rewritten already."""

    def __init__(self, builder: relax.BlockBuilder, readers: Counter) -> None:
        self.builder, self._readers = builder, readers
        self.original: relax.Call | None = None  # the call that is being rewritten, as it was
        self.origin = ""  # of that call

    def producer(self, value: Any, *operators: str, readers: float = 1) -> Found | None:
        """The call that makes a value, if it is one of these and has no more `readers`."""
        while isinstance(value, relax.Var):
            if self._readers[value] > readers:
                return None
            value = self.builder.lookup_binding(value)
        is_wanted = isinstance(value, relax.Call) and operator_of(value) in operators
        return Found(value.op, value.args, value.attrs, value.ty) if is_wanted else None

    def emit(self, value: relax.Expr) -> relax.Expr:
        return self.builder.emit(value)

    def call_te(self, make: Callable, *tensors: Any, **naming: Any) -> relax.Expr:
        return call_te(self.builder, make, *tensors, **naming)


#: From a call with its type, what replaces it, or `None`.
Rule = Callable[[Graph, relax.Call], relax.Expr | None]


def rewritten(mod: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """The first rule that answers has its way."""
    origins, readers, by_call = origins_in(mod), Counter[Any](), {}
    for _, func in graphs_of(mod):
        readers.update(nodes_of(func.body.body, relax.Var))
        for binding in nodes_of(func.body, relax.VarBinding):
            readers.update(_operands(binding.value))
            by_call[binding.value] = origins.get(binding.var, "")
    rewriter = _Rewriter(mod, rules, readers, by_call)
    for name, func in sorted(graphs_of(mod), key=lambda item: item[0].name_hint):
        rewriter.builder_.update_func(name, rewriter.visit_expr(func))
    tidy = relax.transform.CanonicalizeBindings()(rewriter.builder_.get())
    return relax.transform.DeadCodeElimination()(tidy)


def sizes_of(value: Any, dtype: str = "float32") -> list[Extent] | None:
    """Of a tensor of this type that has a known shape and is not always empty."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or str(kind.dtype) != dtype:
        return None
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None
    sizes = [size_of(n) if not varies([n]) or is_ranged(n) else 0 for n in kind.shape]
    return sizes if all(sizes) else None


def array_of(value: Any, dtype: str = "float32") -> np.ndarray | None:
    """A view of a constant of this type."""
    is_known = isinstance(value, tvm.ir.GenericConst) and sizes_of(value, dtype) is not None
    return np.from_dlpack(value.value) if is_known else None


def whole_numbers(values: Any) -> list[Extent]:
    return [size_of(value) for value in values]


def _operands(value: Any) -> list[relax.Var]:
    if isinstance(value, relax.Call | relax.Tuple):
        parts = value.args if isinstance(value, relax.Call) else value.fields
        return [operand for part in parts for operand in _operands(part)]
    return nodes_of(value, relax.Var)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, rules: Any, readers: Counter, origins: Any) -> None:
        super().__init__(mod)
        self._rules, self._origins, self._readers = rules, origins, readers

    def visit_call_(self, old: relax.Call) -> relax.Expr:
        graph = Graph(self.builder_, self._readers)
        graph.original, graph.origin = old, self._origins.get(old, "")
        call = self.builder_.normalize(self.visit_expr_post_order(old))
        return next((new for rule in self._rules if (new := rule(graph, call)) is not None), call)
