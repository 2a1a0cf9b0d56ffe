"""One node as a model of its own, to evaluate it or to look up its definition."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from ...errors import InputError
from ...runtime.tensors import TensorSpec
from .cutting import with_graph
from .inputs import value_info
from .sessions import reference_outputs


def model_of(
    nodes: Sequence[onnx.NodeProto],
    whole: onnx.ModelProto,
    inputs: Sequence[TensorSpec],
    constants: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    outputs = [helper.make_empty_tensor_value_info(x) for n in nodes for x in n.output if x]
    graph = helper.make_graph(nodes, "node", list(map(value_info, inputs)), outputs, constants)
    return with_graph(whole, graph)


def evaluated(
    node: onnx.NodeProto, whole: onnx.ModelProto, arrays: Mapping[str, np.ndarray]
) -> list[np.ndarray | None] | None:
    """By ONNX Runtime, one for each of the node's outputs. None unless all are numeric tensors."""
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    try:
        results = reference_outputs(model_of([node], whole, [], constants), {})
    except InputError:
        return None
    if not all(isinstance(array, np.ndarray) and array.dtype != object for array in results):
        return None
    return [results.pop(0) if name else None for name in node.output]


def has_definition(node: onnx.NodeProto) -> bool:
    """Whether the specification defines its operator by others."""
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, node.domain)
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def definition_of(
    node: onnx.NodeProto, whole: onnx.ModelProto, inputs: Sequence[TensorSpec]
) -> onnx.GraphProto:
    alone, operator = model_of([node], whole, inputs), (node.domain, node.op_type)
    graph = inliner.inline_selected_functions(alone, [operator], inline_schema_functions=True).graph
    if any((inner.domain, inner.op_type) == operator for inner in graph.node):
        raise ValueError("the specification does not define it for these inputs")
    return graph
