"""The operators that index a table, kept within it. TVM's would read or write outside."""

import numpy as np
from tvm import relax
from tvm.relax import op

from .node import Node, constant_like, constant_of, converts, shape_of

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")


@converts(*_ALONG_AN_AXIS, "GatherND", "ScatterND")
def _indexed(node: Node) -> relax.Expr:
    table, indices, *updates = node.inputs
    axis, first = node.attributes.get("axis", 0), node.attributes.get("batch_dims", 0)
    if node.operator in _ALONG_AN_AXIS:
        indices = _clipped(node, indices, np.array(shape_of(table)[axis]))
    else:
        indices = _clipped(
            node, indices, np.array(shape_of(table)[first:][: shape_of(indices)[-1]])
        )
    if node.operator == "Gather":  # the default mode prints a warning
        return op.take(table, indices, axis % table.ty.ndim, mode="clip")
    return node.stock([table, indices, *updates], node.attributes)


def _clipped(node: Node, indices: relax.Expr, lengths: np.ndarray) -> relax.Expr:
    """Counted from the start, and below the `lengths` of the axes that they index."""
    if (known := constant_of(indices)) is not None:
        known = np.where(known < 0, known + lengths, known)
        return constant_like(indices, known.clip(0, lengths - 1))
    # One limit for unequal axes would refuse valid coordinates.
    if lengths.min() == lengths.max() > 0:
        node.note_index(indices, int(lengths.min()))
    zero, ends, lasts = (constant_like(indices, value) for value in (0, lengths, lengths - 1))
    from_start = op.where(op.less(indices, zero), op.add(indices, ends), indices)
    return node.builder.emit(op.maximum(op.minimum(from_start, lasts), zero))
