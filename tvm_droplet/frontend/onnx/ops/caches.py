"""Moving the parts of sequences by amounts that are known only at the call."""

import numpy as np
from tvm import relax, te, tirx

from ....graph.marks import APPENDS
from ....graph.relax_graph import OPAQUE
from ....shapes.sizes import Extent, expression_of, varies
from ..pairs import APPEND
from .lengths import checked, not_negative
from .node import Node, constant, converts, shape_of


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> relax.Expr:
    cache, update, starts = node.padded_inputs(3)
    axis = node.attributes.get("axis", -2) % cache.ty.ndim
    length, count = shape_of(cache)[axis], shape_of(update)[axis]
    if starts is None:
        starts = constant(np.zeros(shape_of(cache)[0]), "int64")
    elif node.attributes.get("mode") == b"circular":
        starts = not_negative(node, "write_indices", starts)
    else:
        node.note_index(starts, length - count + 1)
        starts = checked(node, "write_indices", starts, length - count)

    def scatter(old: te.Tensor, new: te.Tensor, first: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            place = tirx.floormod(i[axis] - first[i[0]], length)
            return tirx.if_then_else(place < count, new(*i[:axis], place, *i[axis + 1 :]), old(*i))

        return te.compute(old.shape, element, name="scatter")

    return node.builder.emit_te(scatter, cache, update, starts)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> relax.Expr:
    (x, lengths), time = node.inputs, node.attributes.get("time_axis", 0)

    def reverse(values: te.Tensor, counts: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            count = counts[i[1 - time]]
            place = tirx.Select(i[time] < count, count - 1 - i[time], i[time])
            return values(*i[:time], place, *i[time + 1 :])

        return te.compute(values.shape, element, name="reverse")

    node.note_index(lengths, shape_of(x)[time] + 1)
    lengths = checked(node, "sequence_lens", lengths, shape_of(x)[time])
    return node.builder.emit_te(reverse, x, lengths)


@converts(APPEND)
def _append(node: Node) -> relax.Expr:
    past, new = node.inputs
    return appended(node, past, new, node.attributes["axis"] % past.ty.ndim)


def appended(node: Node, past: relax.Expr, new: relax.Expr, axis: int) -> relax.Expr:
    """A concatenation. Where the past has a range, a program may do it in place."""
    past, new = map(node.builder.normalize, (past, new))
    old_shape, shape = shape_of(past), shape_of(new)
    held, count = old_shape.pop(axis), shape.pop(axis)
    if not varies([held]) or count == 0 or old_shape != shape:
        return node.apply("Concat", past, new, axis=axis)

    def cache(old: te.Tensor, added: te.Tensor) -> te.Tensor:
        def element(*i: tirx.Var) -> tirx.Expr:
            place = i[axis] - old.shape[axis]
            return tirx.if_then_else(place < 0, old(*i), added(*i[:axis], place, *i[axis + 1 :]))

        whole = list(old.shape)
        whole[axis] += added.shape[axis]
        return te.compute(whole, element, name="cache")

    notes = {"op_pattern": OPAQUE, APPENDS: axis}
    return node.builder.emit_te(cache, past, new, primfunc_attrs=notes)


def written_into(
    node: Node, past: relax.Expr | None, new: relax.Expr, starts: relax.Expr, length: Extent
) -> relax.Expr:
    """Along axis 2: the past up to each sequence's start, then what is new, and then zeros.

    The past must reach each start, and what is new must fit.
    """
    count = shape_of(new)[2]
    held = 0 if past is None else shape_of(past)[2]

    def cache(old: te.Tensor, added: te.Tensor, first: te.Tensor, size: tirx.Expr) -> te.Tensor:
        batch, heads, count, depth = added.shape

        def element(b: tirx.Var, h: tirx.Var, t: tirx.Var, d: tirx.Var) -> tirx.Expr:
            place, zero = t - first[b], tirx.const(0, added.dtype)
            later = tirx.if_then_else(place < count, added[b, h, place, d], zero)
            return tirx.if_then_else(place < 0, old[b, h, t, d], later) if held else later

        return te.compute((batch, heads, size, depth), element, name="cache")

    grows = varies([held]) and length == held + count
    notes = {"op_pattern": OPAQUE, APPENDS: 2} if grows else {}
    operands = past if held else new, new, starts, expression_of(length)
    return node.builder.emit_te(cache, *operands, primfunc_attrs=notes)
