"""The operators that index a table, kept within it. TVM's would read or write outside."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import relax
from tvm.relax import op

from ....runtime.tensors import TensorSpec
from .node import Node, constant_like, constant_of, converts, shape_of

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_INDEXING = (*_ALONG_AN_AXIS, "GatherND", "ScatterND")
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def with_index_limits(
    graph: onnx.GraphProto, shapes: Mapping[str, list[int]], inputs: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Give each input that indexes tables the length of the shortest."""
    return tuple(
        replace(spec, index_limit=_limit(graph, shapes, spec.name)) if "int" in spec.dtype else spec
        for spec in inputs
    )


def _limit(graph: onnx.GraphProto, shapes: Mapping[str, list[int]], name: str) -> int | None:
    aliases, limits = {name}, []
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif node.op_type in _INDEXING and node.input[1] in aliases and node.input[0] in shapes:
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            table, indices = shapes[node.input[0]], shapes.get(node.input[1], [0])
            lengths = np.unique(_lengths(node.op_type, attributes, table, indices))
            # One limit for unequal axes would refuse valid coordinates.
            if len(lengths) == 1 and lengths[0] > 0:
                limits.append(int(lengths[0]))
    return min(limits, default=None)


def _lengths(
    operator: str, attributes: Mapping[str, Any], table: list[int], indices: list[int]
) -> np.ndarray:
    """Of the axes that are indexed, in a shape that broadcasts against the indices."""
    if operator in _ALONG_AN_AXIS:
        return np.array(table[attributes.get("axis", 0)])
    first = attributes.get("batch_dims", 0)
    return np.array(table[first : first + indices[-1]])


def _clipped(node: Node) -> relax.Expr:
    """The node's indices, counted from the start and within the table."""
    table, indices = node.inputs[:2]
    lengths = _lengths(node.operator, node.attributes, shape_of(table), shape_of(indices))
    if (known := constant_of(indices)) is not None:
        known = np.where(known < 0, known + lengths, known)
        return constant_like(indices, known.clip(0, lengths - 1))
    zero, ends, lasts = (constant_like(indices, value) for value in (0, lengths, lengths - 1))
    from_start = op.where(op.less(indices, zero), op.add(indices, ends), indices)
    return node.builder.emit(op.maximum(op.minimum(from_start, lasts), zero))


@converts(*_INDEXING)
def _indexed(node: Node) -> relax.Expr:
    table, _, *updates = node.inputs
    indices = _clipped(node)
    if node.operator == "Gather":
        axis = node.attributes.get("axis", 0) % table.ty.ndim
        return op.take(table, indices, axis, mode="clip")  # the default mode prints a warning
    return node.stock([table, indices, *updates], node.attributes)
