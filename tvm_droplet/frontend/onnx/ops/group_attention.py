"""ONNX Runtime's ``GroupQueryAttention``: rotary embeddings, a cache and attention in one node."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, is_at_most, larger, lower_bound, smaller
from ..counts import Counts
from .attending import (
    attend,
    by_head,
    joined,
    lowest_bias,
    mask_bias,
    split,
    window,
    without_padding,
)
from .caches import written_into
from .indexing import gather
from .lengths import checked
from .node import Node, constant, constant_of, converts, shape_of, sliced
from .rotary import rotated

_TOTAL = 6  # the position of the input total_sequence_length


class _Lengths(NamedTuple):
    keys: Extent  # of the cache that it gives
    total: Extent  # of the longest sequence
    ends: relax.Expr  # of each sequence, with what is new
    starts: relax.Expr  # where that goes
    #: Whether a call may have no past. Only then can new positions be padding, at the end.
    may_be_first: bool


@converts("GroupQueryAttention")
def _group_query_attention(node: Node) -> relax.Expr:
    """Each sequence's new keys follow its own old ones, in a cache that may be longer than both."""
    q, k, v, past_k, past_v, _, _, cos, sin, positions, added = node.padded_inputs(11)
    node.require_defaults(causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    settings = node.attributes
    if settings.get("smooth_softmax") == 1:
        raise ValueError("its attribute smooth_softmax is not supported")
    node = replace(node, is_widened=str(q.ty.dtype) == "float16")
    heads = [settings["num_heads"], settings["kv_num_heads"], settings["kv_num_heads"]]
    if k is None:
        q, k, v = split(node, q, [n * shape_of(q)[2] // sum(heads) for n in heads])
    q, k, v = (by_head(node, _wide(node, x), n) for x, n in zip((q, k, v), heads, strict=True))
    queries = shape_of(q)[2]
    lengths = _lengths(node, queries, 0 if past_k is None else shape_of(past_k)[2])
    if settings.get("do_rotary"):
        positions = _positions(node, positions, queries, lengths)
        cos, sin = (
            op.expand_dims(_wide(node, gather(node, table, positions, wraps=False)), 1)
            for table in (cos, sin)
        )
        q, k = (rotated(node, x, cos, sin, settings.get("rotary_interleaved")) for x in (q, k))
    # The caches keep their type, so that they can grow in place.
    k, v = (
        written_into(node, old, _narrow(node, new), lengths.starts, lengths.keys)
        for old, new in ((past_k, k), (past_v, v))
    )
    output = _attended(node, q, _wide(node, k), _wide(node, v), added, lengths)
    return relax.Tuple([_narrow(node, joined(node, output)), k, v])


def _wide(node: Node, value: relax.Expr) -> relax.Expr:
    return node.emit(op.astype(value, "float32")) if node.is_widened else value


def _narrow(node: Node, value: relax.Expr) -> relax.Expr:
    return node.emit(op.astype(value, "float16")) if node.is_widened else value


def _lengths(node: Node, queries: Extent, held: Extent) -> _Lengths:
    last, given = node.optional(5), node.operands[_TOTAL]
    if isinstance(given, Counts) or constant_of(given) is not None:
        (total,) = node.extents(_TOTAL)
    else:  # shapes cannot depend on data, so the cache is taken to be full, and that is checked
        total = held + queries
        same = node.reshape(checked(node, "total_sequence_length", given, total, total), [1])
        last = op.add(op.astype(last, "int64"), op.subtract(same, node.size(total)))
        last = node.emit(last)
    keys, before = larger(total, held), total - queries
    least = 1 + (queries - 1) * smaller(before, 1)
    last = checked(node, "seqlens_k", last, smaller(keys, held + queries) - 1, least - 1)
    ends = node.emit(op.add(node.reshape(last, [-1]), constant(1, "int64")))
    if is_at_most(before, 0):
        starts = node.emit(op.zeros_like(ends))
    else:
        starts = node.emit(op.maximum(op.subtract(ends, node.size(queries)), constant(0, "int64")))
    return _Lengths(keys, total, ends, starts, lower_bound(before) == 0)


def _positions(
    node: Node, given: relax.Expr | None, queries: Extent, lengths: _Lengths
) -> relax.Expr:
    """Without a past, ONNX Runtime counts on from the very first of those given."""
    if given is None:
        firsts = node.emit(node.reshape(lengths.starts, [-1, 1]))
        return node.apply("Add", firsts, node.steps(queries))
    if not lengths.may_be_first:
        return given
    first = node.emit(sliced(sliced(given, 0, 0, 1), 1, 0, 1))
    has_past = op.greater(node.size(lengths.total - queries), constant(0, "int64"))
    return node.emit(op.where(has_past, given, op.add(first, node.steps(queries))))


def _attended(
    node: Node,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    added: relax.Expr | None,
    lengths: _Lengths,
) -> relax.Expr:
    offset, ends = (
        node.emit(node.reshape(x, [-1, 1, 1, 1])) for x in (lengths.starts, lengths.ends)
    )
    keys, reach = lengths.keys, node.attributes.get("local_window_size", -1)
    # Only ONNX Runtime's kernel for the usual case takes the lowest number for -inf, and lets the
    # window move on over a prompt's padding.
    is_usual = lengths.total != 1 and not node.is_widened and not node.attributes.get("softcap")
    near = window(node, q, keys, offset, reach - 1, 0, None if is_usual or reach <= 0 else ends)
    is_read = node.emit(functools.reduce(op.logical_and, [op.less(node.steps(keys), ends), *near]))
    biases = [] if added is None else [mask_bias(node, q, added, keys)]
    used = without_padding(node, v, ends) if lengths.may_be_first else v  # later, zeros follow
    may_mask_all = added is not None or (lengths.may_be_first and reach > 0 and is_usual)
    closed = lowest_bias(node, q) if is_usual else -np.inf
    return attend(node, q, k, used, biases, is_read, closed if may_mask_all else None).output
