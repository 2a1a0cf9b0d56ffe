"""If. Only the branch that is taken runs."""

from collections.abc import Sequence

import onnx
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from ....runtime.tensors import format_shape
from ....shapes.sizes import Extent, Size
from ..counts import Counts, chosen
from ..refusal import Refusal
from .node import Node, Result, constant_of, converts, shape_of
from .outlining import Closure, Values, as_tensor, outlined, results_of


class UnequalBranches(Exception):
    """Their results differ in shape, and data decides which is taken."""


@converts("If")
def _if(node: Node) -> list[Result]:
    graphs, (condition,) = (node.attributes[f"{x}_branch"] for x in ("then", "else")), node.operands
    if (known := constant_of(condition)) is not None:
        return node.run(list(graphs)[not known.item()], node.captured)
    closure, sides, faults = Closure(node, list(node.captured.values())), [], []
    for graph in graphs:
        try:
            sides.append(_branch(node, graph, closure))
        except Refusal as refusal:
            faults += refusal.faults
    if faults:
        raise Refusal(faults)
    formula = condition.array.item() if isinstance(condition, Counts) else None
    if formula is not None:
        node.note_condition(formula)
    kinds = [node.builder.get()[side].ret_ty for side in sides]
    if not tvm_ffi.structural_equal(*kinds):
        pairs = zip(*(kind.fields for kind in kinds), strict=True)
        shapes = [_either_shape(formula, *pair) for pair in pairs]
        sides = [_reshaping(node, side, closure, shapes) for side in sides]
    calls = [relax.SeqExpr([], relax.Call(side, closure.arguments)) for side in sides]
    results = node.emit(relax.If(node.emit(op.reshape(node.data, [])), *calls))
    return [node.emit(results[i]) for i in range(len(results.ty.fields))]


def _branch(node: Node, graph: onnx.GraphProto, closure: Closure) -> tvm.ir.GlobalVar:
    def body(parameters: Values) -> Values:
        scope = dict(zip(node.captured, closure.inside(parameters), strict=True))
        return list(map(as_tensor, node.run(graph, scope)))

    return outlined(node, "branch", closure.arguments, body)


def _either_shape(condition: Size | None, *kinds: relax.TensorType) -> list[Extent]:
    """One formula for each axis, which is right whichever branch is taken."""
    then, otherwise = (shape_of(relax.Var("result", kind)) for kind in kinds)
    if then == otherwise:
        return then
    if len(then) != len(otherwise):
        raise ValueError(f"its branches give results of {len(then)} and of {len(otherwise)} axes")
    if condition is None:
        shapes = f"{format_shape(then)} and {format_shape(otherwise)}"
        raise UnequalBranches(f"its branches give the shapes {shapes}, so its own depends on data")
    return [a if a == b else chosen(condition, a, b) for a, b in zip(then, otherwise, strict=True)]


def _reshaping(
    node: Node, branch: tvm.ir.GlobalVar, closure: Closure, shapes: Sequence[list[Extent]]
) -> tvm.ir.GlobalVar:
    """The branch, with other formulas for the same shapes."""

    def body(parameters: Values) -> Values:
        results = zip(results_of(node.builder, branch, parameters), shapes, strict=True)
        return [op.reshape(result, shape) for result, shape in results]

    return outlined(node, "reshaped_branch", closure.arguments, body)
