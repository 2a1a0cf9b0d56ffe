"""Whether a decoder's rotary angles depend on where a call ends, as with LongRoPE.

The first chunks of a long call would get the angles of a short one. That shows only past some
length, so no short trial finds it, and the graph has to tell.
"""

from collections.abc import Collection

import onnx

from .graphs import nodes_in, read_by

_DECIDING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ReduceMax"}


def rescales_positions(graph: onnx.GraphProto, positions: Collection[str]) -> bool:
    """If it looks at a call's last position, or if a comparison leads to its angles."""
    of_tokens = {value.name for value in graph.input}.difference(positions)
    of_tokens.difference_update(tensor.name for tensor in graph.initializer)
    of_positions, decided = set(positions), set[str]()
    for node in nodes_in(graph):
        read = set(read_by(node))
        if node.op_type == "Shape":
            continue  # it tells nothing of the values
        if node.op_type in ("Cos", "Sin") and read & decided:
            return True
        if read & of_tokens:
            of_tokens.update(node.output)
            continue
        if read & of_positions:
            if node.op_type == "ReduceMax":
                return True
            of_positions.update(node.output)
        if node.op_type in _DECIDING or read & decided:
            decided.update(node.output)
    return False
