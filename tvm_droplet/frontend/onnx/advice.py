"""Where to cut a model so that what is left can be compiled, and is worth compiling."""

import shlex
from collections.abc import Collection, Sequence

import onnx

from .graphs import needed_for, read_by, with_inner_nodes
from .operators import LAYERS
from .refusal import Fault, PlacedRefusal, Refusal

_LONGEST_FLAG = 240


def with_advice(refusal: Refusal, graph: onnx.GraphProto, names: Collection[str]) -> PlacedRefusal:
    """`names` are the values in the user's file, which folding may have changed."""
    outputs = [value.name for value in graph.output]
    starts = _after_the_faults(refusal, graph)
    cuts = [
        (needed_for(refusal.before, graph), "before that", "--outputs", refusal.before),
        (needed_for(outputs, graph, starts), "after that", "--start-at", starts),
    ]
    advice = [
        f"{where}, with {flag} {shlex.quote(','.join(values))}"
        for nodes, where, flag, values in sorted(cuts, key=lambda cut: -_layers_among(cut[0]))
        if values and _layers_among(nodes) and set(values) <= set(names)
        if len(",".join(values)) <= _LONGEST_FLAG
    ]
    # The flags come last, to be copied.
    cutting = f"; or the model can be cut {', or '.join(advice)}" if advice else ""
    return PlacedRefusal(
        f"{refusal}; tvm_droplet.InferenceSession leaves such nodes to ONNX Runtime{cutting}",
        {fault: _place_of(fault, graph, names) for fault in refusal.faults},
    )


def _place_of(fault: Fault, graph: onnx.GraphProto, names: Collection[str]) -> list[str]:
    """The first values among `names` that its node spoils."""
    spoilt: set[str] = set()
    for node in graph.node:
        is_its_own = any(inner.name == fault.node for inner in with_inner_nodes(node))
        if is_its_own or (spoilt and spoilt.intersection(read_by(node))):
            if known := [name for name in node.output if name and name in names]:
                return known
            spoilt.update(node.output)
    return []


def _after_the_faults(refusal: Refusal, graph: onnx.GraphProto) -> list[str]:
    """The values that lead from the faults to the first layers with weights after the last fault.

    The import could not judge what followed a shape that depends on data. The work from there to
    the next layer is light and often as bad, so it is left out too.
    """
    faulty = {fault.node for fault in refusal.faults}
    nodes = [x for x in graph.node if any(inner.name in faulty for inner in with_inner_nodes(x))]
    before = {
        name
        for node in needed_for((x for n in nodes for x in n.output), graph)
        for name in node.output
    }
    weights, kept, starts = {tensor.name for tensor in graph.initializer}, set[str](), []
    spoilt = {name for node in nodes for name in node.output}
    for node in graph.node:
        read = read_by(node)
        is_layer = node.op_type in LAYERS and not weights.isdisjoint(read)
        if before.isdisjoint(node.output) and (
            kept.intersection(read) or (is_layer and spoilt.intersection(read))
        ):
            kept.update(node.output)
            starts += [name for name in read if name in spoilt | before]
        elif spoilt.intersection(read):
            spoilt.update(node.output)
    is_whole = spoilt.isdisjoint(value.name for value in graph.output)
    return list(dict.fromkeys(starts)) if is_whole else []


def _layers_among(nodes: Sequence[onnx.NodeProto]) -> int:
    return sum(inner.op_type in LAYERS for node in nodes for inner in with_inner_nodes(node))
