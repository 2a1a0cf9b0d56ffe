"""Which outputs of a graph are meant to come back as inputs, by its nodes and by their names."""

from collections import ChainMap
from collections.abc import Collection, MutableMapping

import onnx

from .graphs import attribute_values, nodes_in, subgraphs_of

#: Our own operator: a ``Concat`` of a cache and what is new.
APPEND = "AppendToCache"
#: For each operator with a memory, the positions of those inputs and of their outputs.
_CARRYING = {
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
    "com.microsoft.Attention": {4: 1},
    "com.microsoft.DynamicQuantizeLSTM": {5: 1, 6: 2},
    **{".Attention": {4: 1, 5: 2}, ".LSTM": {5: 1, 6: 2}, ".GRU": {5: 1}, ".RNN": {5: 1}},
}
_MOVING = {
    *("Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    "Unsqueeze",
}
_NAMES = ("past_key_values", "present"), ("past", "present")

#: By a value's name, the input that it comes from.
_Origins = MutableMapping[str, str]


def pairs_in(graph: onnx.GraphProto, inputs: Collection[str]) -> list[tuple[str, str]]:
    """Each an input and an output. They are guesses, and an input may be in several."""
    continued: _Origins = {}
    _trace(graph, {name: name for name in inputs}, continued)
    outputs = [value.name for value in graph.output]
    named = [(x, x.replace(old, new)) for old, new in _NAMES for x in inputs if old in x]
    traced = [(continued[name], name) for name in outputs if name in continued]
    return [pair for pair in dict.fromkeys([*named, *traced]) if pair[1] in outputs]


def growing_axis(graph: onnx.GraphProto, name: str, rank: int) -> int | None:
    """That along which a node adds to this input."""
    for node in nodes_in(graph):
        if _is_append(node) and node.input[0] == name:
            return int(attribute_values(node)["axis"]) % rank
        carried = (node.input[at] for at in _slots(node))
        if node.op_type.endswith("Attention") and name in carried:
            return rank - 2
    return None


def operator_for(node: onnx.NodeProto, caches: Collection[str]) -> str:
    """By which it is converted, if these inputs grow."""
    return APPEND if _is_append(node) and node.input[0] in caches else node.op_type


def _is_append(node: onnx.NodeProto) -> bool:
    return node.op_type == "Concat" and len(node.input) == 2


def _slots(node: onnx.NodeProto) -> dict[int, int]:
    slots = _CARRYING.get(f"{node.domain}.{node.op_type}", {})
    return {i: o for i, o in slots.items() if i < len(node.input) and o < len(node.output)}


def _trace(graph: onnx.GraphProto, moved: _Origins, continued: _Origins) -> None:
    """Note the values that are an input in another shape, and those that go on from one."""
    for node in graph.node:
        for at, output in _slots(node).items():
            if node.input[at] in moved:
                continued[node.output[output]] = moved[node.input[at]]
        if node.op_type in _MOVING:
            for origins in (x for x in (moved, continued) if node.input[0] in x):
                origins.update(dict.fromkeys(node.output, origins[node.input[0]]))
        elif node.op_type == "Concat" and node.input[0] in continued:
            continued[node.output[0]] = continued[node.input[0]]
        elif _is_append(node) and node.input[0] in moved:
            continued[node.output[0]] = moved[node.input[0]]
        for branch in subgraphs_of(node) if node.op_type == "If" else ():
            _trace(branch, ChainMap({}, moved), inner := ChainMap({}, continued))
            for outer, value in zip(node.output, branch.output, strict=True):
                if value.name in inner:
                    continued[outer] = inner[value.name]
