"""The part of a model that computes some of its values."""

from collections.abc import Sequence

import onnx
from onnx import helper

from ...errors import InputError, suggest
from .graphs import needed_for, read_by


def cut(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """The inputs that these outputs do not depend on go too."""
    graph = model.graph
    computed = [name for node in graph.node for name in node.output if name]
    for name in outputs:
        if name not in computed:
            raise InputError(f"the model computes no value {name!r}{suggest(name, computed)}")
        if outputs.count(name) > 1:
            raise InputError(f"the outputs name {name!r} twice")
    nodes = needed_for(outputs, graph)
    read = {name for node in nodes for name in read_by(node)}
    part = helper.make_graph(
        nodes,
        graph.name or "model",
        [value for value in graph.input if value.name in read],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in read],
        sparse_initializer=[s for s in graph.sparse_initializer if s.values.name in read],
    )
    return with_graph(model, part)


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    new = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=model.ir_version,
    )
    new.metadata_props.extend(model.metadata_props)
    return new
