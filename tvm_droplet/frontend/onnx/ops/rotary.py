"""Rotary position embeddings."""

from tvm import relax
from tvm.relax import op

from .indexing import gather
from .node import Node, constant, converts, shape_of, sliced


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> relax.Expr:
    x, cos, sin, positions = node.padded_inputs(4)
    return _at_positions(node, x, cos, sin, positions)


@converts("com.microsoft.RotaryEmbedding")
def _rotary_embedding_from_a_start(node: Node) -> relax.Expr:
    x, positions, cos, sin = node.inputs
    node.require_defaults(is_packed_batching=0)
    if positions.ty.ndim < 2:  # the first position alone
        steps = node.apply("Reshape", node.steps(shape_of(x)[-2]), constant([1, -1], "int64"))
        positions = node.apply("Add", positions, steps)
    return _at_positions(node, x, cos, sin, positions)


def _at_positions(
    node: Node, x: relax.Expr, cos: relax.Expr, sin: relax.Expr, positions: relax.Expr | None
) -> relax.Expr:
    """`x` is (batch, head, position, feature), or (batch, position, the features of all heads)."""
    shape, head_axis = shape_of(x), 1
    if len(shape) == 3:
        heads = node.attributes.get("num_heads") or shape[2] // (2 * shape_of(cos)[-1])
        x, head_axis = node.emit(node.reshape(x, [*shape[:2], heads, -1])), 2
    if positions is not None:
        cos, sin = (gather(node, table, positions, wraps=False) for table in (cos, sin))
    half = (node.attributes.get("rotary_embedding_dim") or shape_of(x)[3]) // 2
    cos, sin = (op.expand_dims(sliced(table, 2, 0, half), head_axis) for table in (cos, sin))
    return node.reshape(rotated(node, x, cos, sin, node.attributes.get("interleaved")), shape)


def rotated(
    node: Node, x: relax.Expr, cos: relax.Expr, sin: relax.Expr, is_interleaved: int | None
) -> relax.Expr:
    """Turn pairs of features by the angles. Features beyond those stay as they are."""
    cos, sin = node.emit(cos), node.emit(sin)
    half, (*others, depth) = shape_of(cos)[-1], shape_of(x)
    if is_interleaved:
        a, b = (sliced(x, 3, first, 2 * half, 2) for first in (0, 1))
    else:
        a, b = (sliced(x, 3, first, first + half) for first in (0, half))
    parts = [
        op.subtract(op.multiply(a, cos), op.multiply(b, sin)),
        op.add(op.multiply(a, sin), op.multiply(b, cos)),
    ]
    if is_interleaved:
        parts = [node.reshape(op.concat([op.expand_dims(p, 4) for p in parts], 4), [*others, -1])]
    if 2 * half < depth:
        parts.append(sliced(x, 3, 2 * half, depth))
    return node.emit(op.concat(parts, 3))
