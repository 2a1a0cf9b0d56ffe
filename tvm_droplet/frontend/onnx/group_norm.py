"""GroupNormalization by way of InstanceNormalization, as PyTorch exports it.

ONNX Runtime would fold it into its definition, whose ``E[x^2] - E[x]^2`` cancels far from zero.
"""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .graphs import graphs_in, nodes_in

_OPERATOR = "GroupNormalization"


def without_group_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    if all(node.op_type != _OPERATOR for node in nodes_in(model.graph)):
        return model
    model = copy.deepcopy(model)
    for graph in reversed(list(graphs_in(model.graph))):  # inner ones first, for nodes are copied
        nodes = [new for node in graph.node for new in _expanded(node)]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _expanded(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if node.op_type != _OPERATOR:
        return [node]
    x, scale, bias = node.input
    nodes: list[onnx.NodeProto] = []
    settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    groups, epsilon = settings["num_groups"], settings.get("epsilon", 1e-5)

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.output[0]}/group_norm_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(values: object) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, "int64")))

    ones, zeros = (add("CastLike", constant([value] * groups), x) for value in (1, 0))
    grouped = add("Reshape", x, constant([0, groups, -1]))
    normal = add("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    # There is a scale for each channel, or before opset 21 for each group.
    by_scale = add("Concat", constant([0]), add("Shape", scale), constant([-1]), axis=0)
    scale, bias = (add("Unsqueeze", value, constant([1])) for value in (scale, bias))
    shifted = add("Add", add("Mul", add("Reshape", normal, by_scale), scale), bias)
    shape = add("Shape", x)
    return [*nodes, helper.make_node("Reshape", [shifted, shape], node.output)]
