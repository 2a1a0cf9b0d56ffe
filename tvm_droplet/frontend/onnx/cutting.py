"""The part of a model that computes some of its values from some others."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto, checker, helper, shape_inference

from ...errors import InputError, suggest
from .graphs import needed_for, read_by
from .sessions import output_types, within_reach


class Part(NamedTuple):
    outputs: Sequence[str] = ()  # by default the model's own
    starts: Sequence[str] = ()  # values that become inputs
    #: Inputs that the user has named. One that has a default in the file then loses that.
    fed: Sequence[str] = ()


WHOLE = Part()


def cut(model: onnx.ModelProto, part: Part) -> onnx.ModelProto:
    """The model itself, if that is the whole. The inputs that the part does not read go too."""
    graph = model.graph
    defaults = {x.name for x in graph.input} & {x.name for x in graph.initializer} & set(part.fed)
    if not (part.outputs or part.starts or defaults):
        return model
    for label, names in ("outputs", part.outputs), ("values to start at", part.starts):
        _require_computed(graph, label, names)
    if both := set(part.outputs) & set(part.starts):
        raise InputError(f"the model cannot both start and end at {min(both)!r}")
    outputs = list(map(helper.make_empty_tensor_value_info, part.outputs)) or graph.output
    nodes = needed_for((value.name for value in outputs), graph, part.starts)
    read = {*(name for node in nodes for name in read_by(node)), *(x.name for x in outputs)}
    if unread := [name for name in part.starts if name not in read]:
        raise InputError(f"the outputs do not depend on {unread[0]!r}, so it can be no input")
    if twins := [x for node in nodes for x in node.output if x in part.starts]:
        raise InputError(
            f"the node that computes {twins[0]!r} is needed too: start at all of its outputs"
        )
    is_cut = bool(part.outputs or part.starts)
    inputs = [value for value in graph.input if value.name in read or not is_cut]
    new = helper.make_graph(
        nodes,
        graph.name or "model",
        [*_described(model, part.starts), *inputs],
        outputs,
        [tensor for tensor in graph.initializer if tensor.name in read - defaults],
        sparse_initializer=[s for s in graph.sparse_initializer if s.values.name in read],
    )
    return with_graph(model, new)


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    new = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=model.ir_version,
    )
    new.metadata_props.extend(model.metadata_props)
    return new


def _require_computed(graph: onnx.GraphProto, label: str, names: Sequence[str]) -> None:
    computed = [name for node in graph.node for name in node.output if name]
    for name in names:
        if name not in computed:
            raise InputError(f"the model computes no value {name!r}{suggest(name, computed)}")
        if names.count(name) > 1:
            raise InputError(f"the {label} name {name!r} twice")


def _described(model: onnx.ModelProto, names: Sequence[str]) -> Iterable[onnx.ValueInfoProto]:
    """With their types, and with as much of their shapes as can be inferred."""
    if not names:
        return
    before = within_reach(cut(model, Part(names)))
    types, inferred = output_types(before), {}
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, EncodeError):
        del before.graph.output[:]
        graph = shape_inference.infer_shapes(before, data_prop=True).graph
        inferred = {value.name: value.type.tensor_type for value in graph.value_info}
    for name in names:
        kind = types[name].removeprefix("tensor(").removesuffix(")").upper()
        if kind not in TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
            raise InputError(f"{name!r} is not a tensor, and only those are supported")
        shape = None
        if name in inferred and inferred[name].HasField("shape"):
            # A name that inference has made up would tie nothing together, and mean nothing.
            shape = [x.dim_value or _own(x.dim_param) for x in inferred[name].shape.dim]
        yield helper.make_tensor_value_info(name, TensorProto.DataType.Value(kind), shape)


def _own(dimension: str) -> str | None:
    return None if not dimension or dimension.startswith("unk__") else dimension
