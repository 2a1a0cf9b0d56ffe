"""Bring an ONNX model into the one form that the importer handles well."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError
from onnx import checker, helper, shape_inference, version_converter

from ...errors import InputError, writing_to
from ...runtime.tensors import TensorSpec
from ..memory import require_memory
from .graphs import graphs_in, nodes_in
from .group_norm import without_group_norms
from .inputs import dtype_of, value_info
from .sessions import fold_constants, opset_of
from .weights import folder_of, is_large, set_folder, written_out

# Best first. From 17 on, ONNX Runtime joins the pieces of a layer norm into one node.
_WANTED_OPSETS = (17, 13)
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


@contextlib.contextmanager
def normalised(
    original: onnx.ModelProto, inputs: Sequence[TensorSpec]
) -> Iterator[onnx.ModelProto]:
    """A model with a recent opset, settled inputs, folded constants and named nodes.

    Its weights are in a temporary folder, which lasts as long as the context.
    """
    model, weights = _skeleton(original, inputs)
    _require_memory(model, inputs)
    with writing_to("the temporary folder"):
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        unfolded = Path(folder, "weights")
        weights = written_out(weights, folder_of(original), unfolded)
        del original  # it may hold the last copy of the weights in memory

        def folded(skeleton: onnx.ModelProto) -> onnx.ModelProto:
            del skeleton.graph.input[len(inputs) :]
            skeleton.graph.initializer.extend(weights)
            set_folder(skeleton, Path(folder))
            return fold_constants(skeleton)

        upgraded = without_group_norms(_upgrade(model))
        try:
            model = folded(upgraded)
        except InputError:
            if upgraded is model:
                raise
            model = folded(model)  # the converter gives a float16 Clip limits in float32, for one
        for node in nodes_in(model.graph):
            node.name = node.name or next(filter(None, node.output), "")
        yield model


def _skeleton(
    original: onnx.ModelProto, inputs: Sequence[TensorSpec]
) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """The model with its large weights as extra inputs, for the converter copies it often."""
    source = original.graph
    weights: list[onnx.TensorProto] = []
    small: list[onnx.TensorProto] = []
    for tensor in source.initializer:
        (weights if is_large(tensor) else small).append(tensor)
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


def _require_memory(skeleton: onnx.ModelProto, inputs: Sequence[TensorSpec]) -> None:
    """Before constants are folded, which may be the large tensors."""
    try:
        graph = shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, EncodeError):
        graph = skeleton.graph  # ONNX Runtime will say what is wrong

    def known(values: Iterable[onnx.ValueInfoProto]) -> Iterator[TensorSpec]:
        for value in values:
            with contextlib.suppress(InputError):
                sizes = tuple(size.dim_value for size in value.type.tensor_type.shape.dim)
                yield TensorSpec(value.name, sizes, dtype_of(value))

    inner = [spec for part in graphs_in(graph) for spec in known(part.value_info)]
    require_memory([*known(graph.input[: len(inputs)]), *known(graph.output)], inner)


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = opset_of(model)
    if model.functions:  # the converter drops them
        return model
    if opset < 9 and any(node.op_type == "Scan" for node in nodes_in(model.graph)):
        return model  # it takes the batch off such a node, and leaves it on the tensors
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
