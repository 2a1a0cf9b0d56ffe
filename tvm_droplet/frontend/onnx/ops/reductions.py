"""The reductions that TVM gets wrong for integers."""

from dataclasses import replace

from tvm import relax
from tvm.relax import op

from .node import Node, converts


@converts("ReduceL2", "ReduceLogSum", "ReduceMean")
def _through_floats(node: Node) -> relax.Expr:
    """As in ONNX Runtime, the result is rounded towards zero."""
    x, *axes = node.inputs
    if "int" not in (dtype := str(x.ty.dtype)):
        return node.stock(node.inputs, node.attributes)
    floats = replace(node, operands=[node.emit(op.astype(x, "float64")), *axes])
    return op.astype(_through_floats(floats), dtype)
