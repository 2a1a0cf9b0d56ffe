"""Attention, as the specification and as ONNX Runtime's optimiser write it."""

import functools
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent, varies
from .caches import written_into
from .indexing import gather
from .lengths import checked, not_negative
from .node import (
    DependsOnData,
    Mismatch,
    Node,
    constant,
    constant_like,
    constant_of,
    converts,
    shape_of,
    sliced,
)
from .rotary import rotated


class _Stages(NamedTuple):
    """In the order of the attribute ``qk_matmul_output_mode``."""

    scores: relax.Expr
    capped: relax.Expr
    biased: relax.Expr
    weights: relax.Expr
    output: relax.Expr


@converts("Attention")
def _attention(node: Node) -> relax.Expr:
    q, k, v, mask, past_k, past_v, lengths = node.padded_inputs(7)
    settings, is_flat = node.attributes, q.ty.ndim == 3
    if is_flat:
        q = _by_head(node, q, settings["q_num_heads"])
        k, v = (_by_head(node, x, settings["kv_num_heads"]) for x in (k, v))
    offset = node.size(0 if past_k is None else shape_of(past_k)[2])
    k, v = _after(node, past_k, k), _after(node, past_v, v)
    queries, keys = shape_of(q)[2], shape_of(k)[2]
    biases = [] if mask is None else [_mask_bias(node, q, mask, keys)]
    is_read, behind = None, settings.get("left_window_size", -1)
    if lengths is not None:
        lengths = node.reshape(checked(node, "nonpad_kv_seqlen", lengths, keys), [-1, 1, 1, 1])
        lengths = node.emit(lengths)
        is_read = node.emit(op.less(node.steps(keys), lengths))
        offset = node.emit(op.subtract(lengths, node.size(queries)))
    ahead = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
    biases += [_bias(node, q, x) for x in _window(node, q, keys, offset, behind, ahead)]
    may_mask_all = mask is not None or lengths is not None or behind >= 0
    closed = _lowest(node, q) if may_mask_all else None
    used = v if lengths is None else _without_padding(node, v, lengths)
    stages = _attend(node, q, k, used, biases, is_read, closed)
    output = _joined(node, stages.output) if is_flat else stages.output
    return relax.Tuple([output, k, v, stages[settings.get("qk_matmul_output_mode", 0)]])


@converts("com.microsoft.Attention")
def _projecting_attention(node: Node) -> relax.Expr:
    x, weights, bias, mask, past, added = node.padded_inputs(6)
    node.require_defaults(do_rotary=0, past_present_share_buffer=0)
    sizes = node.attributes.get("qkv_hidden_sizes", [shape_of(weights)[1] // 3] * 3)
    projected = op.matmul(x, weights)
    projected = projected if bias is None else op.add(projected, bias)
    q, k, v = (
        _by_head(node, p, node.attributes["num_heads"]) for p in _split(node, projected, sizes)
    )
    if past is not None:
        k, v = (
            _after(node, node.apply("Gather", past, constant(i, "int64")), new)
            for i, new in enumerate((k, v))
        )
    output = _with_padding(node, q, k, v, mask, added, shape_of(k)[2] - shape_of(q)[2])
    if node.output_count == 1:
        return output
    return relax.Tuple([output, op.concat([op.expand_dims(k, 0), op.expand_dims(v, 0)])])


@converts("MultiHeadAttention")
def _multi_head_attention(node: Node) -> relax.Expr:
    *parts, bias, mask, added, past_k, past_v = node.padded_inputs(8)
    if any(part is None for part in parts):
        raise ValueError("packed queries, keys and values are not supported")
    start: Extent = 0
    for i, part in enumerate(parts):
        if part.ty.ndim == 3:  # keys and values that are split by head have had their bias
            stop = start + shape_of(part)[2]
            part = part if bias is None else op.add(part, sliced(bias, 0, start, stop))
            parts[i], start = _by_head(node, part, node.attributes["num_heads"]), stop
    k, v = _after(node, past_k, parts[1]), _after(node, past_v, parts[2])
    past = shape_of(k)[2] - shape_of(node.builder.normalize(parts[1]))[2]
    return relax.Tuple([_with_padding(node, parts[0], k, v, mask, added, past), k, v])


@converts("GroupQueryAttention")
def _group_query_attention(node: Node) -> relax.Expr:
    """Each sequence's new keys follow its own old ones, in a cache that may be longer than both."""
    q, k, v, past_k, past_v, last, _, cos, sin, positions, added = node.padded_inputs(11)
    if constant_of(node.inputs[6]) is None:
        raise DependsOnData("its total_sequence_length, and so the size of its cache,")
    node.require_defaults(causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    settings, total, queries = node.attributes, np.ravel(node.setting(6))[0].item(), shape_of(q)[1]
    if settings.get("smooth_softmax") == 1:
        raise ValueError("its attribute smooth_softmax is not supported")
    heads = [settings["num_heads"], settings["kv_num_heads"], settings["kv_num_heads"]]
    if k is None:
        q, k, v = _split(node, q, [n * shape_of(q)[2] // sum(heads) for n in heads])
    q, k, v = (_by_head(node, x, n) for x, n in zip((q, k, v), heads, strict=True))
    held = 0 if past_k is None else shape_of(past_k)[2]
    keys, is_prompt = max(total, held), queries == total  # the first one is padded at its end
    least, most = (1, keys) if is_prompt else (queries, min(keys, held + queries))
    last = checked(node, "seqlens_k", last, most - 1, least - 1)
    lengths = node.emit(op.add(node.reshape(last, [-1]), constant(1, "int64")))
    starts = node.emit(op.subtract(lengths, node.size(queries)))
    if is_prompt:
        starts = constant(np.zeros(shape_of(lengths)), "int64")
    if settings.get("do_rotary"):
        if positions is None:
            positions = node.apply(
                "Add",
                node.apply("Reshape", starts, constant([-1, 1], "int64")),
                node.steps(queries),
            )
        cos, sin = (
            op.expand_dims(gather(node, table, positions, wraps=False), 1) for table in (cos, sin)
        )
        q, k = (rotated(node, x, cos, sin, settings.get("rotary_interleaved")) for x in (q, k))
    k, v = (written_into(node, old, new, starts, keys) for old, new in ((past_k, k), (past_v, v)))
    offset, lengths = (node.emit(node.reshape(x, [-1, 1, 1, 1])) for x in (starts, lengths))
    window = settings.get("local_window_size", -1)
    bounds = [op.less(node.steps(keys), lengths), *_window(node, q, keys, offset, window - 1, 0)]
    is_read = node.emit(functools.reduce(op.logical_and, bounds))
    biases = [] if added is None else [_mask_bias(node, q, added, keys)]
    used = _without_padding(node, v, lengths) if is_prompt else v  # later, zeros follow the end
    may_mask_all = added is not None or (is_prompt and window > 0)
    # Only ONNX Runtime's kernel for the usual case takes the lowest number for -inf.
    is_usual = total > 1 and not node.is_widened and not settings.get("softcap")
    closed = _lowest(node, q) if is_usual else -np.inf
    stages = _attend(node, q, k, used, biases, is_read, closed if may_mask_all else None)
    return relax.Tuple([_joined(node, stages.output), k, v])


def _attend(
    node: Node,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    biases: list,
    is_read: relax.Expr | None = None,
    closed: float | None = None,
) -> _Stages:
    """All are (batch, head, position, feature). Heads that share keys are rows of one matmul.

    A bias is added to a score, and so keeps a NaN, as in ONNX Runtime. Where `is_read` is false,
    the score does not matter at all. A query gives zeros if it reads no key whose bias is above
    `closed`, which is None where every query has a key.
    """
    (batch, heads, queries, depth), groups = shape_of(q), shape_of(k)[1]

    def product(a: relax.Expr, b: relax.Expr) -> relax.Expr:
        if groups == heads:
            return op.matmul(a, b)
        rows = node.reshape(a, [batch, groups, heads // groups * queries, -1])
        return node.reshape(op.matmul(rows, b), [batch, heads, queries, -1])

    scale = constant_like(q, node.attributes.get("scale") or int(depth) ** -0.5)
    capped = scores = node.emit(op.multiply(product(q, op.permute_dims(k, [0, 1, 3, 2])), scale))
    if (cap := node.attributes.get("softcap", 0)) > 0:
        limit = constant_like(q, cap)
        capped = node.emit(op.multiply(op.tanh(op.divide(scores, limit)), limit))
    bias = node.emit(functools.reduce(op.add, biases)) if biases else None
    biased = capped if bias is None else node.emit(op.add(capped, bias))
    hidden, zero = constant_like(q, -np.inf), constant_like(q, 0)
    if is_read is not None:
        biased = node.emit(op.where(is_read, biased, hidden))
    weights = node.emit(op.nn.softmax(biased))
    output = node.emit(product(weights, v))
    if closed is not None:
        mask = zero if bias is None else bias
        mask = node.emit(mask if is_read is None else op.where(is_read, mask, hidden))
        is_open = op.logical_not(op.less_equal(mask, constant_like(q, closed)))
        count = op.sum(op.astype(is_open, "int32"), -1, keepdims=True)
        has_keys = node.emit(op.greater(count, constant(0, "int32")))
        weights, output = (node.emit(op.where(has_keys, x, zero)) for x in (weights, output))
    return _Stages(scores, capped, biased, weights, output)


def _lowest(node: Node, q: relax.Expr) -> float:
    """The bias that ONNX Runtime takes for -inf. It has no kernel of its own for float64."""
    dtype = "float16" if node.is_widened else str(q.ty.dtype)
    return -np.inf if dtype == "float64" else float(ml_dtypes.finfo(dtype).min)


def _without_padding(node: Node, values: relax.Expr, lengths: relax.Expr) -> relax.Expr:
    """With zeros beyond each sequence's end, for a weight of zero would not hide a NaN there."""
    places = node.apply("Reshape", node.steps(shape_of(values)[2]), constant([-1, 1], "int64"))
    return node.emit(op.where(op.less(places, lengths), values, constant_like(values, 0)))


def _with_padding(
    node: Node,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    mask: relax.Expr | None,
    added: relax.Expr | None,
    past: Extent,
) -> relax.Expr:
    """ONNX Runtime's masks: the ends (and then the starts) of the sequences, or ones and zeros."""
    batch, keys = shape_of(q)[0], shape_of(k)[2]
    bias = None
    if mask is not None:
        if mask.ty.ndim == 1:
            bounds = node.emit(op.astype(node.reshape(mask, [-1, 1, 1, 1]), "int64"))
            ends = bounds if shape_of(mask) == [batch] else sliced(bounds, 0, 0, int(batch))
            if node.operator == "Attention":  # MultiHeadAttention takes a negative one for 0
                ends = not_negative(node, "mask_index", node.emit(ends))
            is_open = op.less(node.steps(keys), ends)
            if shape_of(mask) == [2 * batch]:
                has_begun = op.greater_equal(node.steps(keys), sliced(bounds, 0, batch, 2 * batch))
                is_open = op.logical_and(is_open, has_begun)
        else:
            is_open = op.greater(
                node.reshape(mask, [batch, 1, -1, shape_of(mask)[-1]]), constant_like(mask, 0)
            )
        bias = _bias(node, q, is_open, node.attributes.get("mask_filter_value", -1e4))
    if node.attributes.get("unidirectional"):
        # It hides later keys by the lowest number, so a query masked by that attends to them too.
        (is_earlier,) = _window(node, q, keys, node.size(past), -1, 0)
        if keys != past + (queries := shape_of(q)[2]):  # it hides none from the last query
            is_last = op.equal(node.reshape(node.steps(queries), [-1, 1]), node.size(queries - 1))
            is_earlier = node.emit(op.logical_or(is_earlier, is_last))
        lowest = constant_like(q, np.finfo("float32").min)
        bias = node.apply(
            "Where", is_earlier, constant_like(q, 0) if bias is None else bias, lowest
        )
    biases = [x for x in (added, bias) if x is not None]
    return _joined(node, _attend(node, q, k, v, biases).output)


def _window(
    node: Node, q: relax.Expr, keys: Extent, offset: relax.Expr, behind: int, ahead: int
) -> list:
    """For each bound, whether a key is that near to a query. A negative bound is none."""
    if behind < 0 and ahead < 0:
        return []
    rows = node.apply("Reshape", node.steps(shape_of(q)[2]), constant([-1, 1], "int64"))
    places = node.apply("Add", rows, offset)
    distance = node.apply("Sub", node.steps(keys), places)
    tests = []
    if behind >= 0:
        tests.append(node.apply("Greater", distance, constant(-behind - 1, "int64")))
    if ahead >= 0:
        tests.append(node.apply("Less", distance, constant(ahead + 1, "int64")))
    return tests


def _mask_bias(node: Node, q: relax.Expr, mask: relax.Expr, keys: Extent) -> relax.Expr:
    bias = (
        _bias(node, q, mask)
        if str(mask.ty.dtype) == "bool"
        else node.emit(op.astype(mask, str(q.ty.dtype)))
    )
    *others, covered = shape_of(bias)
    if varies([covered]) and covered != keys:
        raise Mismatch(covered, keys)
    if covered >= keys:
        return bias
    return op.concat([bias, constant_like(q, np.full([*others, keys - covered], -np.inf))], -1)


def _bias(node: Node, q: relax.Expr, is_open: relax.Expr, closed: float = -np.inf) -> relax.Expr:
    return node.apply(
        "Where", node.builder.normalize(is_open), constant_like(q, 0), constant_like(q, closed)
    )


def _after(node: Node, past: relax.Expr | None, new: relax.Expr) -> relax.Expr:
    return new if past is None else node.apply("Concat", past, new, axis=2)


def _split(node: Node, x: relax.Expr, sizes: list[int]) -> list[relax.Expr]:
    x, bounds = node.emit(x), itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, 2, start, stop) for start, stop in bounds]


def _by_head(node: Node, x: relax.Expr, heads: int) -> relax.Expr:
    x = node.emit(x)
    return node.emit(op.permute_dims(node.reshape(x, [*shape_of(x)[:2], heads, -1]), [0, 2, 1, 3]))


def _joined(node: Node, x: relax.Expr) -> relax.Expr:
    batch, _, length, _ = shape_of(x)
    return node.emit(node.reshape(op.permute_dims(x, [0, 2, 1, 3]), [batch, length, -1]))
