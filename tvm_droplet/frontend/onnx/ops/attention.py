"""Attention, as the specification and as ONNX Runtime's optimiser write it."""

import numpy as np
from tvm import relax
from tvm.relax import op

from ....shapes.sizes import Extent
from .attending import (
    as_bias,
    attend,
    by_head,
    joined,
    lowest_bias,
    mask_bias,
    split,
    window,
    without_padding,
)
from .caches import appended
from .lengths import checked, not_negative
from .node import (
    Node,
    constant,
    constant_like,
    converts,
    shape_of,
    sliced,
)


@converts("Attention")
def _attention(node: Node) -> relax.Expr:
    q, k, v, mask, past_k, past_v, lengths = node.padded_inputs(7)
    settings, is_flat = node.attributes, q.ty.ndim == 3
    if is_flat:
        q = by_head(node, q, settings["q_num_heads"])
        k, v = (by_head(node, x, settings["kv_num_heads"]) for x in (k, v))
    offset = node.size(0 if past_k is None else shape_of(past_k)[2])
    k, v = _after(node, past_k, k), _after(node, past_v, v)
    queries, keys = shape_of(q)[2], shape_of(k)[2]
    biases = [] if mask is None else [mask_bias(node, q, mask, keys)]
    is_read, behind = None, settings.get("left_window_size", -1)
    if lengths is not None:
        lengths = node.reshape(checked(node, "nonpad_kv_seqlen", lengths, keys), [-1, 1, 1, 1])
        lengths = node.emit(lengths)
        is_read = node.emit(op.less(node.steps(keys), lengths))
        offset = node.emit(op.subtract(lengths, node.size(queries)))
    ahead = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
    biases += [as_bias(node, q, x) for x in window(node, q, keys, offset, behind, ahead)]
    may_mask_all = mask is not None or lengths is not None or behind >= 0
    closed = lowest_bias(node, q) if may_mask_all else None
    used = v if lengths is None else without_padding(node, v, lengths)
    stages = attend(node, q, k, used, biases, is_read, closed)
    output = joined(node, stages.output) if is_flat else stages.output
    return relax.Tuple([output, k, v, stages[settings.get("qk_matmul_output_mode", 0)]])


@converts("com.microsoft.Attention")
def _projecting_attention(node: Node) -> relax.Expr:
    x, weights, bias, mask, past, added = node.padded_inputs(6)
    node.require_defaults(do_rotary=0, past_present_share_buffer=0)
    sizes = node.attributes.get("qkv_hidden_sizes", [shape_of(weights)[1] // 3] * 3)
    projected = op.matmul(x, weights)
    projected = projected if bias is None else op.add(projected, bias)
    q, k, v = (
        by_head(node, p, node.attributes["num_heads"]) for p in split(node, projected, sizes)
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
            parts[i], start = by_head(node, part, node.attributes["num_heads"]), stop
    k, v = _after(node, past_k, parts[1]), _after(node, past_v, parts[2])
    past = shape_of(k)[2] - shape_of(node.builder.normalize(parts[1]))[2]
    return relax.Tuple([_with_padding(node, parts[0], k, v, mask, added, past), k, v])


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
        bias = as_bias(node, q, is_open, node.attributes.get("mask_filter_value", -1e4))
    if node.attributes.get("unidirectional"):
        # It hides later keys by the lowest number, so a query masked by that attends to them too.
        (is_earlier,) = window(node, q, keys, node.size(past), -1, 0)
        if keys != past + (queries := shape_of(q)[2]):  # it hides none from the last query
            is_last = op.equal(node.reshape(node.steps(queries), [-1, 1]), node.size(queries - 1))
            is_earlier = node.emit(op.logical_or(is_earlier, is_last))
        lowest = constant_like(q, np.finfo("float32").min)
        bias = node.apply(
            "Where", is_earlier, constant_like(q, 0) if bias is None else bias, lowest
        )
    biases = [x for x in (added, bias) if x is not None]
    return joined(node, attend(node, q, k, v, biases).output)


def _after(node: Node, past: relax.Expr | None, new: relax.Expr) -> relax.Expr:
    return new if past is None else appended(node, past, new, 2)
