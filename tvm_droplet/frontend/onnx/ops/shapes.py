"""Operators that compute nothing."""

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

from .node import Node, constant, constant_of, converts, shape_of


@converts("Shape")
def _shape(node: Node) -> relax.Expr:
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return constant(shape_of(node.inputs[0])[start:end], "int64")


@converts("Reshape")
def _reshape(node: Node) -> relax.Expr:
    wanted = constant_of(node.optional(1))
    if wanted is not None and node.attributes.get("allowzero") and 0 in wanted:
        # There are no elements to move, and TVM would take the 0 to mean "as before".
        return node.builder.emit_te(
            lambda x: te.compute(wanted.tolist(), lambda *_: tvm.tirx.const(0, x.dtype)),
            node.inputs[0],
            primfunc_name_hint="empty",
        )
    return node.stock(node.inputs, node.attributes)


@converts("Dropout")
def _dropout(node: Node) -> relax.Expr:
    data, ratio, training = node.inputs[0], node.optional(1), node.optional(2)
    if training is not None and constant_of(training) != np.False_ and constant_of(ratio) != 0:
        raise ValueError("dropping values at random, in training mode, is not supported")
    if node.output_count == 1:
        return data
    mask = op.ones(shape_of(data), "bool" if node.opset >= 10 else str(data.ty.dtype))
    return relax.Tuple([data, node.builder.emit(mask)])


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> relax.Expr:
    """TVM pads the result to a fixed length, which is not the operator's meaning."""
    raise ValueError("its output's shape depends on data")
