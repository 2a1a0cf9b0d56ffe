"""Rewrite a graph by rules that look back from a call to the calls before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, te, tirx

from ..loops.loop_nest import nodes_of
from ..shapes.sizes import Extent, expression_of, is_ranged, size_of, varies
from .origins import graphs_of, origins_in
from .relax_graph import operator_of


class Found(NamedTuple):
    """The parts of a call. TVM's own object cannot be tested for truth."""

    op: tvm.ir.Op
    args: Sequence[relax.Expr]
    attrs: tvm.ir.Attrs
    ty: tvm.ir.Type


class Graph:
    """What a rule sees: the part that is rewritten already, and facts about the whole."""

    def __init__(self, mod: tvm.IRModule, builder: relax.BlockBuilder) -> None:
        self._mod, self.builder = mod, builder
        self.original: relax.Call | None = None  # the call that is being rewritten, as it was
        self.function: tvm.ir.GlobalVar | None = None  # that has it

    @property
    def origin(self) -> str:
        """The model's node that this call comes from."""
        return self._origins.get(self.original, "")

    def producer(self, value: relax.Expr, *operators: str, readers: float = 1) -> Found | None:
        """The call that makes a value, if it is one of these and has no more `readers`."""
        while isinstance(value, relax.Var):
            if readers < np.inf and self._readers[value] > readers:
                return None
            value = self.builder.lookup_binding(value)
        is_wanted = isinstance(value, relax.Call) and operator_of(value) in operators
        return Found(value.op, value.args, value.attrs, value.ty) if is_wanted else None

    def kernel(self, call: relax.Call) -> tirx.PrimFunc:
        """That of a ``call_tir`` which the graph has had from the start."""
        return self._mod[call.args[0]]

    def is_marked(self, call: relax.Call | Found, mark: str) -> bool:
        """Whether it is such a call, and its kernel has one of the `graph.marks`."""
        is_known = operator_of(call) == "call_tir" and call.args[0].name_hint in self._mod
        return is_known and mark in self.kernel(call).attrs

    def emit(self, value: relax.Expr) -> relax.Expr:
        return self.builder.emit(value)

    def call_te(
        self, make: Callable[..., te.Tensor], *tensors: relax.Expr, **naming: object
    ) -> relax.Expr:
        """A call of the kernel that `make` computes from placeholders for the tensors."""
        return _call_te(self.builder, make, *tensors, **naming)

    @cached_property
    def _bindings(self) -> list[relax.VarBinding]:
        graphs = (func for _, func in graphs_of(self._mod))
        return [binding for func in graphs for binding in nodes_of(func.body, relax.VarBinding)]

    @cached_property
    def _readers(self) -> Counter[relax.Var]:
        readers = Counter(x for binding in self._bindings for x in _operands(binding.value))
        for _, func in graphs_of(self._mod):
            readers.update(nodes_of(func.body.body, relax.Var))
        return readers

    @cached_property
    def _origins(self) -> dict[relax.Expr, str]:
        by_variable = origins_in(self._mod)
        return {binding.value: by_variable.get(binding.var, "") for binding in self._bindings}


#: From a call with its type, what replaces it, or `None`.
Rule = Callable[[Graph, relax.Call], relax.Expr | None]


def rewritten(mod: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """Each call is offered to the rules in turn, and the first that answers has its way.

    A rule may add kernels. Values and kernels that nothing uses any more are dropped.
    """
    rewriter = _Rewriter(mod, rules)
    for name, func in sorted(graphs_of(mod), key=lambda item: item[0].name_hint):
        rewriter.graph.function = name
        rewriter.builder_.update_func(name, rewriter.visit_expr(func))
    tidy = relax.transform.CanonicalizeBindings()(rewriter.builder_.get())
    return relax.transform.DeadCodeElimination()(tidy)


def sizes_of(value: relax.Expr, dtype: str = "float32") -> list[Extent] | None:
    """Of a tensor of this type that has a known shape and is not always empty."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or str(kind.dtype) != dtype:
        return None
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None
    sizes = [size_of(n) if not varies([n]) or is_ranged(n) else 0 for n in kind.shape]
    return sizes if all(sizes) else None


def array_of(value: relax.Expr, dtype: str = "float32") -> np.ndarray | None:
    """A view of a constant of this type."""
    is_known = isinstance(value, tvm.ir.GenericConst) and sizes_of(value, dtype) is not None
    return np.from_dlpack(value.value) if is_known else None


def whole_numbers(values: Iterable[tirx.Expr]) -> list[Extent]:
    return [size_of(value) for value in values]


def _call_te(
    builder: relax.BlockBuilder,
    make: Callable[..., te.Tensor],
    *tensors: relax.Expr,
    **naming: object,
) -> relax.Expr:
    """As the builder's own, but `make` may hold on to the model's sizes."""
    if not varies(size for tensor in tensors for size in tensor.ty.shape):
        return builder.call_te(make, *tensors, **naming)
    shapes = ([expression_of(size_of(n)) for n in x.ty.shape] for x in tensors)
    inputs = [te.placeholder(s, str(x.ty.dtype)) for s, x in zip(shapes, tensors, strict=True)]
    result = make(*inputs)
    sizes = [size for tensor in (*inputs, result) for size in tensor.shape]
    hidden = [
        x for x in dict.fromkeys(nodes_of(sizes, tvm.ir.Var)) if not any(map(x.same_as, sizes))
    ]
    func = te.create_prim_func([*inputs, *hidden, result], "int64").without_attr("global_symbol")
    func = tvm.s_tir.renew_defs(func.with_attrs(naming["primfunc_attrs"]))
    kernel = builder.add_func(func, naming["primfunc_name_hint"])
    return relax.call_tir(
        kernel, [*tensors, *hidden], relax.TensorType(result.shape, str(result.dtype))
    )


def _operands(value: relax.Expr) -> list[relax.Var]:
    if isinstance(value, relax.Call | relax.Tuple):
        parts = value.args if isinstance(value, relax.Call) else value.fields
        return [operand for part in parts for operand in _operands(part)]
    return nodes_of(value, relax.Var)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, rules: Sequence[Rule]) -> None:
        super().__init__(mod)
        self._rules, self.graph = rules, Graph(mod, self.builder_)

    def visit_call_(self, old: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(old))
        self.graph.original = old
        answers = (rule(self.graph, call) for rule in self._rules)
        return next((new for new in answers if new is not None), call)
