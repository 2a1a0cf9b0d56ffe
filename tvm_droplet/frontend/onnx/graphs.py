"""Walking an ONNX graph and the graphs inside its nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs_of(node):
            yield from graphs_in(inner)


def nodes_in(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for inner in graphs_in(graph) for node in inner.node]


def with_inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    return [node, *(inner for graph in subgraphs_of(node) for inner in nodes_in(graph))]


def operators_in(model: onnx.ModelProto) -> set[str]:
    """Those of its graph, of its own functions, and of the graphs inside either."""
    outer = [node for body in (model.graph, *model.functions) for node in body.node]
    return {inner.op_type for node in outer for inner in with_inner_nodes(node)}


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """All that it stores, in any of its graphs and functions."""
    in_functions = [node for function in model.functions for node in function.node]
    roots = [model.graph, *(graph for node in in_functions for graph in subgraphs_of(node))]
    graphs = [graph for root in roots for graph in graphs_in(root)]
    for graph in graphs:
        yield from graph.initializer
    for node in (*in_functions, *(node for graph in graphs for node in graph.node)):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def captured_by(graph: onnx.GraphProto) -> list[str]:
    """The names that it takes from the graphs around it."""
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in read_by(node)]
    return [n for n in dict.fromkeys([*read, *(v.name for v in graph.output)]) if n not in own]


def read_by(node: onnx.NodeProto) -> list[str]:
    captured = [name for graph in subgraphs_of(node) for name in captured_by(graph)]
    return [name for name in dict.fromkeys([*node.input, *captured]) if name]


def needed_for(
    names: Iterable[str], graph: onnx.GraphProto, given: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that compute these values from the `given` ones and the inputs, in their order."""
    wanted, known, needed = set(names), set(given), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output) - known:
            needed.append(node)
            wanted.update(read_by(node))
    return needed[::-1]


def describe(name: str, operator: str) -> str:
    return f"node {name!r} ({operator})"


def attribute_values(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
