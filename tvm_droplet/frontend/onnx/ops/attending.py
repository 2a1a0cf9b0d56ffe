"""The steps that all attention operators share."""

import functools
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, varies
from .node import Mismatch, Node, constant, constant_like, shape_of, sliced


class Stages(NamedTuple):
    """In the order of the attribute ``qk_matmul_output_mode``."""

    scores: relax.Expr
    capped: relax.Expr
    biased: relax.Expr
    weights: relax.Expr
    output: relax.Expr


def attend(
    node: Node,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    biases: list,
    is_read: relax.Expr | None = None,
    closed: float | None = None,
) -> Stages:
    """All are (batch, head, position, feature). Several heads may share keys and values.

    A bias is added to a score, and so keeps a NaN, as in ONNX Runtime. Where `is_read` is false,
    the score does not matter at all. A query gives zeros if it reads no key whose bias is above
    `closed`, which is None where every query has a key.
    """
    _, heads, _, depth = shape_of(q)
    k, v = (_for_each_head(node, x, heads) for x in (k, v))
    scale = constant_like(q, node.attributes.get("scale") or int(depth) ** -0.5)
    capped = scores = node.emit(op.multiply(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])), scale))
    if (cap := node.attributes.get("softcap", 0)) > 0:
        limit = constant_like(q, cap)
        capped = node.emit(op.multiply(op.tanh(op.divide(scores, limit)), limit))
    bias = node.emit(functools.reduce(op.add, biases)) if biases else None
    biased = capped if bias is None else node.emit(op.add(capped, bias))
    hidden, zero = constant_like(q, -np.inf), constant_like(q, 0)
    if is_read is not None:
        biased = node.emit(op.where(is_read, biased, hidden))
    weights = node.emit(op.nn.softmax(biased))
    output = node.emit(op.matmul(weights, v))
    if closed is not None:
        mask = zero if bias is None else bias
        mask = node.emit(mask if is_read is None else op.where(is_read, mask, hidden))
        is_open = op.logical_not(op.less_equal(mask, constant_like(q, closed)))
        count = op.sum(op.astype(is_open, "int32"), -1, keepdims=True)
        has_keys = node.emit(op.greater(count, constant(0, "int32")))
        weights, output = (node.emit(op.where(has_keys, x, zero)) for x in (weights, output))
    return Stages(scores, capped, biased, weights, output)


def _for_each_head(node: Node, shared: relax.Expr, heads: Extent) -> relax.Expr:
    """In the form that exporters write too. The layer `Attention` reads through it."""
    batch, groups, *rest = shape_of(shared)
    if groups == heads:
        return shared
    repeated = op.broadcast_to(op.expand_dims(shared, 2), [batch, groups, heads // groups, *rest])
    return node.emit(node.reshape(repeated, [batch, heads, *rest]))


def lowest_bias(node: Node, q: relax.Expr) -> float:
    """The bias that ONNX Runtime takes for -inf. It has no kernel of its own for float64."""
    dtype = "float16" if node.is_widened else str(q.ty.dtype)
    return -np.inf if dtype == "float64" else float(ml_dtypes.finfo(dtype).min)


def without_padding(node: Node, values: relax.Expr, lengths: relax.Expr) -> relax.Expr:
    """With zeros beyond each sequence's end, for a weight of zero would not hide a NaN there."""
    places = node.apply("Reshape", node.steps(shape_of(values)[2]), constant([-1, 1], "int64"))
    return node.emit(op.where(op.less(places, lengths), values, constant_like(values, 0)))


def window(
    node: Node,
    q: relax.Expr,
    keys: Extent,
    offset: relax.Expr,
    behind: int,
    ahead: int,
    ends: relax.Expr | None = None,
) -> list:
    """For each bound, whether a key is that near to a query. A negative bound is none.

    Queries beyond the `ends` of their sequences take the last place.
    """
    if behind < 0 and ahead < 0:
        return []
    rows = node.apply("Reshape", node.steps(shape_of(q)[2]), constant([-1, 1], "int64"))
    places = node.apply("Add", rows, offset)
    if ends is not None:
        places = node.emit(op.minimum(places, op.subtract(ends, constant(1, "int64"))))
    distance = node.apply("Sub", node.steps(keys), places)
    tests = []
    if behind >= 0:
        tests.append(node.apply("Greater", distance, constant(-behind - 1, "int64")))
    if ahead >= 0:
        tests.append(node.apply("Less", distance, constant(ahead + 1, "int64")))
    return tests


def mask_bias(node: Node, q: relax.Expr, mask: relax.Expr, keys: Extent) -> relax.Expr:
    bias = (
        as_bias(node, q, mask)
        if str(mask.ty.dtype) == "bool"
        else node.emit(op.astype(mask, str(q.ty.dtype)))
    )
    *others, covered = shape_of(bias)
    if varies([covered]) and covered != keys:
        raise Mismatch(covered, keys)
    if covered >= keys:
        return bias
    return op.concat([bias, constant_like(q, np.full([*others, keys - covered], -np.inf))], -1)


def as_bias(node: Node, q: relax.Expr, is_open: relax.Expr, closed: float = -np.inf) -> relax.Expr:
    return node.apply(
        "Where", node.builder.normalize(is_open), constant_like(q, 0), constant_like(q, closed)
    )


def split(node: Node, x: relax.Expr, sizes: list[int]) -> list[relax.Expr]:
    x, bounds = node.emit(x), itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, 2, start, stop) for start, stop in bounds]


def by_head(node: Node, x: relax.Expr, heads: int) -> relax.Expr:
    x = node.emit(x)
    return node.emit(op.permute_dims(node.reshape(x, [*shape_of(x)[:2], heads, -1]), [0, 2, 1, 3]))


def joined(node: Node, x: relax.Expr) -> relax.Expr:
    batch, _, length, _ = shape_of(x)
    return node.emit(node.reshape(op.permute_dims(x, [0, 2, 1, 3]), [batch, length, -1]))
