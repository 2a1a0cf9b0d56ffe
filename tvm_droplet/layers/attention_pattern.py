"""Find attention in a graph, and write its formula. One matmul then makes all its operands."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.relax import op

from ..graph.algebra import axes_of
from ..graph.constants import constant
from ..graph.origins import name_for, origin_of
from ..graph.patterns import Found, Graph, array_of, sizes_of, whole_numbers
from ..graph.relax_graph import OPAQUE, named, operator_of
from ..loops.formulas import role
from ..shapes.sizes import Extent, is_at_most, size_of, varies

ATTENTION = "attention"  # the role of the formula's last block
#: Up to so many queries read the keys where they lie. For more, it pays to pack those.
FEW_QUERIES = 4
_ON_SCORES = {
    **{"add": topi.add, "subtract": topi.subtract, "multiply": topi.multiply},
    **{"divide": topi.divide, "where": topi.where, "tanh": topi.tanh},
}
_MOST_STEPS = 6

#: An element-wise call between the scores and the softmax, and which operand the scores are.
_Step = tuple[Found, int]


@dataclass(frozen=True)
class _Operand:
    """Queries, keys or values, with the axes (batch, head, position, feature)."""

    shape: list[Extent]
    source: relax.Expr
    axes: list[int]  # which of the source's each is
    scale: float = 1.0
    start: int | None = None  # of its columns, if the source has heads and features in one axis
    group: int = 1  # the heads that each of the source's serves
    is_read: relax.Expr | None = None  # where this is false, it counts as zero

    @staticmethod
    def of(value: relax.Expr, axes: list[int]) -> "_Operand":
        return _Operand([size_of(value.ty.shape[axis]) for axis in axes], value, axes)

    def stage(self, name: str, tensors: Mapping[relax.Expr, te.Tensor]) -> te.Tensor:
        """With one head for each group."""

        def element(*i: tirx.Var) -> tirx.Expr:
            at = [i[self.axes.index(axis)] for axis in range(len(i))]
            if self.start is not None:
                at[2:] = [self.start + at[2] * self.shape[self.axes.index(3)] + at[3]]
            value = tensors[self.source](*at).astype("float32")
            if self.is_read is not None:
                flags = tensors[self.is_read]
                flag = flags(
                    *(
                        0 if n == 1 else x
                        for n, x in zip(whole_numbers(flags.shape), i, strict=True)
                    )
                )
                value = tirx.Select(flag, value, 0.0)
            return value if self.scale == 1 else value * self.scale

        batch, heads, *rest = self.shape
        return te.compute([batch, heads // self.group, *rest], element, **role(name))


def gathered_attention(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if operator_of(call) != "matmul" or len(shape := sizes_of(call.args[0]) or []) != 4:
        return None
    weights, mends_rows = _without_mending(graph, call.args[0])
    # The mending reads them twice.
    readers = 2 if mends_rows else 1
    reshape = graph.producer(weights, "reshape", readers=readers)
    softmax = (
        graph.producer(reshape.args[0], "nn.softmax")
        if reshape
        else graph.producer(weights, "nn.softmax", readers=readers)
    )
    if not softmax or int(softmax.attrs.axis) not in (-1, softmax.ty.ndim - 1):
        return None
    reshape = graph.producer(softmax.args[0], "reshape")
    logits = reshape.args[0] if reshape else softmax.args[0]
    if (sizes_of(softmax) or [0])[-1] != shape[-1]:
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
    operands = [_traced(graph, x, axes) for x, axes in zip(values, orders, strict=True)]
    if operands[0].group != 1 or operands[1].group != operands[2].group:
        operands = [_Operand.of(x, axes) for x, axes in zip(values, orders, strict=True)]
    if is_at_most(shape[-2], FEW_QUERIES) and any(x.axes[3] != 3 for x in operands[1:]):
        return None  # their features are not side by side
    operands = _merged(graph, operands)
    others = [x for step, own in steps for i, x in enumerate(step.args) if i != own]
    others += [operand.is_read for operand in operands if operand.is_read is not None]
    inputs = list(dict.fromkeys([*(operand.source for operand in operands), *others]))

    def kernel(*tensors: te.Tensor) -> te.Tensor:
        return formula(operands, steps, mends_rows, dict(zip(inputs, tensors, strict=True)))

    result = graph.emit(graph.call_te(kernel, *inputs, **named("attention", OPAQUE)))
    return op.permute_dims(result, [0, 2, 1, 3])


def _without_mending(graph: Graph, weights: relax.Expr) -> tuple[relax.Expr, bool]:
    """PyTorch gives zeros to a query whose keys are all masked, by replacing the NaNs."""
    if (where := graph.producer(weights, "where")) and sizes_of(where.args[2]) == sizes_of(where):
        test, zero = graph.producer(where.args[0], "isnan"), array_of(where.args[1])
        if test and test.args[0].same_as(where.args[2]) and zero is not None and not zero.any():
            return where.args[2], True
    return weights, False


def _scores(
    graph: Graph, value: relax.Expr, shape: list[Extent], most: int
) -> tuple[Found, list[_Step]] | None:
    if sizes_of(value) != shape:
        return None
    if product := graph.producer(value, "matmul"):
        return product, []
    call = graph.producer(value, *_ON_SCORES) if most else None
    for position, operand in enumerate(call.args if call else ()):
        if found := _scores(graph, operand, shape, most - 1):
            assert call is not None
            term = array_of(call.args[1 - position]) if operator_of(call) == "add" else None
            adds_zeros = term is not None and not term.any()
            return found if adds_zeros else (found[0], [*found[1], (call, position)])
    return None


def _traced(graph: Graph, value: relax.Expr, axes: list[int]) -> _Operand:
    """Back through all that the kernel can do as it reads."""
    operand = _Operand.of(value, axes)
    while earlier := _before_move(graph, operand) or _before_arithmetic(graph, operand):
        operand = earlier
    return operand


def _before_move(graph: Graph, operand: _Operand) -> _Operand | None:
    """A transposition, or the repetition of each head for its group."""
    if call := graph.producer(operand.source, "permute_dims"):
        axes = [axes_of(call)[axis] for axis in operand.axes]
        return replace(operand, source=call.args[0], axes=axes)
    flat = graph.producer(operand.source, "reshape") if operand.axes[:2] == [0, 1] else None
    repeated = flat and graph.producer(flat.args[0], "broadcast_to")
    parted = repeated and graph.producer(repeated.args[0], "expand_dims", "reshape")
    if operand.is_read is not None or not (flat and repeated and parted):
        return None
    if len(shape := sizes_of(repeated) or []) != 5:
        return None
    batch, heads, group, *rest = shape
    shapes = [sizes_of(value) for value in (parted.args[0], parted, flat)]
    wanted = [[batch, *middle, *rest] for middle in ([heads], [heads, 1], [heads * group])]
    if shapes != wanted or varies([heads, group]):
        return None
    return replace(operand, source=parted.args[0], group=operand.group * int(group))


def _before_arithmetic(graph: Graph, operand: _Operand) -> _Operand | None:
    """A scale, a widening, or zeros in place of padding."""
    if not (call := graph.producer(operand.source, "multiply", "astype", "where")):
        return None
    source = call.args[1] if operator_of(call) == "where" else call.args[0]
    if (sizes_of(source) or sizes_of(source, "float16")) != sizes_of(call) or not sizes_of(call):
        return None
    if operator_of(call) == "astype":
        return replace(operand, source=source)
    if (number := array_of(call.args[-1])) is None or number.size != 1:
        return None
    if operator_of(call) == "multiply":
        return replace(operand, source=source, scale=operand.scale * number.item())
    is_plain = (
        operand.axes == [0, 1, 2, 3] and operand.is_read is None and call.args[0].ty.ndim == 4
    )
    return (
        replace(operand, source=source, is_read=call.args[0])
        if is_plain and not number.any()
        else None
    )


def _merged(graph: Graph, operands: list[_Operand]) -> list[_Operand]:
    """Those that are projections of one tensor become the columns of one matmul."""
    groups: dict[relax.Expr, dict[int, tuple[np.ndarray, np.ndarray]]] = {}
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


def _projection(
    graph: Graph, value: relax.Expr
) -> tuple[relax.Expr, np.ndarray, np.ndarray] | None:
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


def formula(
    operands: list[_Operand],
    steps: list[_Step],
    mends_rows: bool,
    tensors: Mapping[relax.Expr, te.Tensor],
) -> te.Tensor:
    """Its result has the axes (batch, position, head, feature), as the next layer wants them."""
    names = "queries", "keys", "values"
    q, k, v = (x.stage(name, tensors) for name, x in zip(names, operands, strict=True))
    rows, count, group = q.shape[:3], k.shape[2], operands[1].group

    def shared(head: tirx.Var) -> tirx.Expr:
        return head if group == 1 else head // group

    def over(
        extent: tirx.Expr, shape: Sequence[tirx.Expr], name: str, combine: Callable, term: Callable
    ) -> te.Tensor:
        r = te.reduce_axis((0, extent), "k")
        return te.compute(shape, lambda *i: combine(term(r, *i), r), **role(name))

    def score(r: tirx.Var, b: tirx.Var, h: tirx.Var, i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        return q(b, h, i, r) * k(b, shared(h), j, r)

    biased = over(q.shape[3], [*rows, count], "scores", te.sum, score)
    for call, own in steps:
        inputs = [biased if at == own else tensors[x] for at, x in enumerate(call.args)]
        biased = _ON_SCORES[operator_of(call)](*inputs)
    logits = te.compute(biased.shape, lambda *i: biased(*i), **role("logits"))
    peak = over(count, rows, "peak", te.max, lambda r, *i: logits(*i, r))
    weights = te.compute(logits.shape, lambda *i: te.exp(logits(*i) - peak(*i[:3])), name="weights")
    total = over(count, rows, "total", te.sum, lambda r, *i: weights(*i, r))
    factor = te.compute(rows, lambda *i: 1.0 / total(*i), **role("factor"))
    mixed = over(
        *(count, [*rows, v.shape[3]], "mixed", te.sum),
        lambda r, b, h, i, f: weights(b, h, i, r) * v(b, shared(h), r, f),
    )

    def element(b: tirx.Var, i: tirx.Var, h: tirx.Var, f: tirx.Var) -> tirx.Expr:
        value = mixed(b, h, i, f) * factor(b, h, i)
        # By its bits, so that one test finds both a NaN and an infinity.
        is_finite = (tirx.reinterpret("int32", factor(b, h, i)) & 0x7FFFFFFF) < 0x7F800000
        return tirx.Select(is_finite, value, 0.0) if mends_rows else value

    return te.compute([rows[0], rows[2], rows[1], v.shape[3]], element, **role(ATTENTION))
