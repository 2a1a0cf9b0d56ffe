"""Leave to PyTorch the last steps of a graph that only make a view of an input or another result.

A library's outputs share no memory, and a program may count on it that a view does. A classifier's
first token, beside all its hidden states, is such a result.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

Run = Callable[..., Any]


def with_views_apart(graph: GraphModule, compile_it: Callable[[GraphModule], Run]) -> Run:
    """`compile_it` gets the rest of the graph, with the same arguments."""
    own = copy.deepcopy(graph.graph)
    arguments, output = own.find_nodes(op="placeholder"), own.output_node()
    if not (views := _last_views(own.nodes, arguments, output)):
        return compile_it(graph)
    read = dict.fromkeys(x for node in (*views, output) for x in node.all_input_nodes)
    results = [node for node in read if node not in views and node not in arguments]
    last = Graph()
    copies = {node: last.placeholder(node.name) for node in (*arguments, *results)}
    for node in (*views, output):
        copies[node] = last.node_copy(node, copies.__getitem__)
    output.args = (tuple(results),)
    for node in reversed(views):
        own.erase_node(node)
    rest, finish = GraphModule(graph, own), GraphModule(graph, last).forward
    run = compile_it(rest) if results else rest.forward
    return lambda *given: finish(*given, *run(*given))


def _last_views(nodes: Sequence[Node], arguments: Sequence[Node], output: Node) -> list[Node]:
    """In the graph's order."""
    ends = Counter(id(_storage_of(node)) for node in (*arguments, *output.all_input_nodes))
    views: list[Node] = []
    for node in reversed(nodes):
        source = node.args[0] if node.args else None
        if node is output or not isinstance(source, Node) or (storage := _storage_of(node)) is None:
            continue
        # An operator that works in place gives the very tensor that it was given.
        is_new = node.meta["example_value"] is not source.meta.get("example_value")
        is_view = is_new and storage is _storage_of(source) and "out" not in node.kwargs
        if is_view and ends[id(storage)] > 1 and all(x is output or x in views for x in node.users):
            views.insert(0, node)
    return views


def _storage_of(node: Node) -> torch.UntypedStorage | None:
    value = node.meta.get("example_value")
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage() if is_dense else None
