"""Walking an ONNX graph and the graphs inside its nodes."""

from collections.abc import Iterator

import onnx


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for inner in graphs_in(graph) for node in inner.node]


def describe(name: str, operator: str) -> str:
    return f"node {name!r} ({operator})"
