"""Bring an ONNX model into the one form that the importer handles well."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, version_converter

from ...runtime.tensors import TensorSpec
from .sessions import fold_constants, opset_of

# Best first. From 17 on, ONNX Runtime joins the pieces of a layer norm into one node.
_WANTED_OPSETS = (17, 13)
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4
_LARGEST_SHAPE_TENSOR = 64


def normalise(original: onnx.ModelProto, inputs: Sequence[TensorSpec]) -> onnx.ModelProto:
    """Return a model with a recent opset, static inputs, folded constants and named nodes."""
    model, weights = _skeleton(original, inputs)
    model = _upgrade(model)
    del model.graph.input[len(inputs) :]
    model.graph.initializer.extend(weights)
    model = fold_constants(model)
    for node in model.graph.node:
        node.name = node.name or next(filter(None, node.output), "")
    return model


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    return helper.make_tensor_value_info(spec.name, element, spec.shape)


def _skeleton(
    original: onnx.ModelProto, inputs: Sequence[TensorSpec]
) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """The model with its large weights as extra inputs, for the converter copies it often."""
    source = original.graph
    weights: list[onnx.TensorProto] = []
    small: list[onnx.TensorProto] = []
    for tensor in source.initializer:
        large = any(size > _LARGEST_SHAPE_TENSOR for size in tensor.dims)
        (weights if large else small).append(tensor)
    graph = helper.make_graph(
        source.node,
        source.name or "model",
        [value_info(spec) for spec in inputs]
        + [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights],
        source.output,
        small,
        sparse_initializer=source.sparse_initializer,
    )
    # Declared shapes may be stale or dynamic. They all follow from those of the inputs.
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    model = helper.make_model(
        graph,
        opset_imports=original.opset_import,
        functions=original.functions,
        ir_version=max(original.ir_version, _FIRST_IR_WITH_CONSTANT_WEIGHTS),
    )
    return model, weights


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = opset_of(model)
    if model.functions:  # the converter drops them
        return model
    for wanted in _WANTED_OPSETS:
        if opset >= wanted:
            break
        try:
            upgraded = version_converter.convert_version(model, wanted)
        except Exception:  # The importer reads many old operators, and its result is checked.
            continue
        if opset < 11:
            _keep_old_resize_rules(upgraded.graph)
        return upgraded
    return model


def _keep_old_resize_rules(graph: onnx.GraphProto) -> None:
    """Opset 11 changed where Resize samples by default, which the converter overlooks."""
    old_rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in graph.node:
        if node.op_type == "Resize":
            kept = [a for a in node.attribute if a.name not in old_rules]
            added = [helper.make_attribute(name, value) for name, value in old_rules.items()]
            del node.attribute[:]
            node.attribute.extend(kept + added)
