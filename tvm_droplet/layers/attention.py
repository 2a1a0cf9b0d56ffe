"""Find attention in a graph, and make it one kernel, after one matmul for all its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op

from ..graph.algebra import axes_of
from ..graph.constants import constant
from ..graph.origins import name_for, origin_of
from ..graph.patterns import Graph, array_of, sizes_of
from ..graph.relax_graph import OPAQUE, named, operator_of
from ..loops.formulas import role
from ..shapes.sizes import is_at_most, size_of, varies

_LEAST_QUERIES = 8  # for fewer, packing the keys costs more than the rest
_ON_SCORES = {
    **{"add": topi.add, "subtract": topi.subtract, "multiply": topi.multiply},
    **{"divide": topi.divide, "where": topi.where},
}
_MOST_STEPS = 6

#: An element-wise call between the scores and the softmax, and which operand the scores are.
_Step = tuple[relax.Call, int]


@dataclass(frozen=True)
class _Operand:
    """Queries, keys or values, with the axes (batch, head, position, feature)."""

    shape: list[int]
    source: Any
    axes: list[int]  # which of the source's each is
    scale: float = 1.0
    start: int | None = None  # of its columns, if the source has heads and features in one axis

    def stage(self, name: str, tensor: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = [i[self.axes.index(axis)] for axis in range(len(i))]
            if self.start is not None:
                at[2:] = [self.start + at[2] * self.shape[self.axes.index(3)] + at[3]]
            return tensor(*at) if self.scale == 1 else tensor(*at) * self.scale

        return te.compute(self.shape, element, **role(name))


def fuse_attention(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if operator_of(call) != "matmul" or len(shape := sizes_of(call.args[0]) or []) != 4:
        return None
    weights, mends_rows = _without_mending(graph, call.args[0])
    # The mending reads them twice.
    reshape = graph.producer(weights, "reshape", readers=1 + mends_rows)
    softmax = (
        graph.producer(reshape.args[0], "nn.softmax")
        if reshape
        else graph.producer(weights, "nn.softmax", readers=1 + mends_rows)
    )
    if not softmax or int(softmax.attrs.axis) not in (-1, softmax.ty.ndim - 1):
        return None
    reshape = graph.producer(softmax.args[0], "reshape")
    logits = reshape.args[0] if reshape else softmax.args[0]
    if (sizes_of(softmax) or [0])[-1] != shape[-1] or is_at_most(shape[-2], _LEAST_QUERIES - 1):
        return None
    if not (found := _scores(graph, logits, list(shape), _MOST_STEPS)):
        return None
    product, steps = found
    values = *product.args, call.args[1]
    if any(len(sizes := sizes_of(x) or ()) != 4 or sizes[:2] != shape[:2] for x in values):
        return None
    if varies([product.args[0].ty.shape[3], call.ty.shape[3]]):
        return None
    orders = [0, 1, 2, 3], [0, 1, 3, 2], [0, 1, 2, 3]
    operands = _merged(graph, [_traced(graph, x, a) for x, a in zip(values, orders, strict=True)])
    others = [x for step, own in steps for i, x in enumerate(step.args) if i != own]
    inputs = list(dict.fromkeys([*(operand.source for operand in operands), *others]))

    def kernel(*tensors: te.Tensor) -> te.Tensor:
        return _attention(operands, steps, mends_rows, dict(zip(inputs, tensors, strict=True)).get)

    result = graph.emit(graph.call_te(kernel, *inputs, **named("attention", OPAQUE)))
    return op.permute_dims(result, [0, 2, 1, 3])


def _without_mending(graph: Graph, weights: Any) -> tuple[Any, bool]:
    """PyTorch gives zeros to a query whose keys are all masked, by replacing the NaNs."""
    if (where := graph.producer(weights, "where")) and sizes_of(where.args[2]) == sizes_of(where):
        test, zero = graph.producer(where.args[0], "isnan"), array_of(where.args[1])
        if test and test.args[0].same_as(where.args[2]) and zero is not None and not zero.any():
            return where.args[2], True
    return weights, False


def _scores(
    graph: Graph, value: Any, shape: list[int], most: int
) -> tuple[Any, list[_Step]] | None:
    if sizes_of(value) != shape:
        return None
    if product := graph.producer(value, "matmul"):
        return product, []
    call = graph.producer(value, *_ON_SCORES) if most else None
    for position, operand in enumerate(call.args if call else ()):
        if found := _scores(graph, operand, shape, most - 1):
            assert call is not None
            term = array_of(call.args[1 - position]) if operator_of(call) == "add" else None
            return found[0], found[1] + [(call, position)] * (term is None or bool(term.any()))
    return None


def _traced(graph: Graph, value: Any, axes: list[int]) -> _Operand:
    """Back through the transpositions and scales that the kernel can do as it reads."""
    operand = _Operand([size_of(value.ty.shape[axis]) for axis in axes], value, axes)
    while call := graph.producer(operand.source, "permute_dims", "multiply"):
        if operator_of(call) == "permute_dims":
            axes = [axes_of(call)[axis] for axis in operand.axes]
            operand = replace(operand, source=call.args[0], axes=axes)
        elif (factor := array_of(call.args[1])) is not None and factor.size == 1:
            if sizes_of(call.args[0]) != sizes_of(call):
                break
            operand = replace(operand, source=call.args[0], scale=operand.scale * factor.item())
        else:
            break
    return operand


def _merged(graph: Graph, operands: list[_Operand]) -> list[_Operand]:
    """Those that are projections of one tensor become the columns of one matmul."""
    groups: dict[Any, dict[int, tuple[np.ndarray, np.ndarray]]] = {}
    for number, operand in enumerate(operands):
        if found := _projection(graph, operand.source):
            groups.setdefault(found[0], {})[number] = found[1:]
    for x, group in groups.items():
        if len(group) > 1:
            weights, bias = (
                constant(np.hstack(part)) for part in zip(*group.values(), strict=True)
            )
            name = name_for(origin_of(operands[number].source) for number in group)
            source, start = graph.builder.emit(op.add(op.matmul(x, weights), bias), name), 0
            for number, (own, _) in group.items():
                operands[number] = replace(operands[number], source=source, start=start)
                start += own.shape[1]
    return operands


def _projection(graph: Graph, value: Any) -> tuple[Any, np.ndarray, np.ndarray] | None:
    """The input, the weights and the bias of a matmul whose columns are split by head."""
    shape, reshape = sizes_of(value) or [], graph.producer(value, "reshape")
    if not reshape or sizes_of(value := reshape.args[0]) != [*shape[:2], math.prod(shape[2:])]:
        return None
    bias = np.zeros(math.prod(shape[2:]), "float32")
    if call := graph.producer(value, "add"):
        term, value = call.args if array_of(call.args[0]) is not None else list(call.args)[::-1]
        if (array := array_of(term)) is None or array.shape != bias.shape:
            return None
        bias = array
    product = graph.producer(value, "matmul")
    weights = array_of(product.args[1]) if product else None
    if not product or weights is None or weights.shape[1:] != bias.shape:
        return None
    return (
        (product.args[0], weights, bias) if sizes_of(product) == sizes_of(reshape.args[0]) else None
    )


def _attention(
    operands: list[_Operand], steps: list[_Step], mends_rows: bool, tensor_of: Callable
) -> te.Tensor:
    """Its result has the axes (batch, position, head, feature), as the next layer wants them."""
    names = "queries", "keys", "values"
    q, k, v = (x.stage(name, tensor_of(x.source)) for name, x in zip(names, operands, strict=True))
    rows, count = q.shape[:3], k.shape[2]

    def over(extent: Any, shape: Any, name: str, combine: Any, term: Callable) -> te.Tensor:
        r = te.reduce_axis((0, extent), "k")
        return te.compute(shape, lambda *i: combine(term(r, *i), r), **role(name))

    def score(r: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return q(b, h, i, r) * k(b, h, j, r)

    biased = over(q.shape[3], [*rows, count], "scores", te.sum, score)
    for call, own in steps:
        inputs = [biased if at == own else tensor_of(x) for at, x in enumerate(call.args)]
        biased = _ON_SCORES[operator_of(call)](*inputs)
    logits = te.compute(biased.shape, lambda *i: biased(*i), **role("logits"))
    peak = over(count, rows, "peak", te.max, lambda r, *i: logits(*i, r))
    weights = te.compute(logits.shape, lambda *i: te.exp(logits(*i) - peak(*i[:3])), name="weights")
    total = over(count, rows, "total", te.sum, lambda r, *i: weights(*i, r))
    factor = te.compute(rows, lambda *i: 1.0 / total(*i), **role("factor"))
    mixed = over(
        *(count, [*rows, v.shape[3]], "mixed", te.sum),
        lambda r, b, h, i, f: weights(b, h, i, r) * v(b, h, r, f),
    )

    def element(b: Any, i: Any, h: Any, f: Any) -> Any:
        value = mixed(b, h, i, f) * factor(b, h, i)
        # By its bits, since TVM lets LLVM assume that no comparison meets a NaN.
        is_finite = (tirx.reinterpret("int32", factor(b, h, i)) & 0x7FFFFFFF) < 0x7F800000
        return tirx.Select(is_finite, value, 0.0) if mends_rows else value

    return te.compute([rows[0], rows[2], rows[1], v.shape[3]], element, **role("attention"))
