"""Find the node that makes a model fail its check."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError
from ...runtime.tensors import Arrays, specs_of
from .importer import describe
from .normalise import value_info
from .sessions import reference_outputs

#: Takes a model, its inputs and its right outputs, and returns what is wrong, if anything.
Check = Callable[[onnx.ModelProto, Arrays, list[np.ndarray]], str | None]


def first_faulty_node(model: onnx.ModelProto, inputs: Arrays, check: Check) -> str | None:
    """Check each node alone, on the values that reach it in ONNX Runtime."""
    names = [name for node in model.graph.node for name in node.output if name]
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    try:
        values = dict(inputs) | dict(zip(names, reference_outputs(exposed, inputs), strict=True))
    except InputError:
        return None
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        fed = {name: values[name] for name in node.input if name in values}
        outputs = {name: values[name] for name in node.output if name}
        plain = all(isinstance(value, np.ndarray) for value in (fed | outputs).values())
        if not plain or any(attribute.HasField("g") for attribute in node.attribute):
            continue
        graph = helper.make_graph(
            [node],
            node.name,
            _value_infos(fed),
            _value_infos(outputs),
            [constants[name] for name in dict.fromkeys(node.input) if name in constants],
        )
        alone = helper.make_model(graph, opset_imports=model.opset_import)
        if problem := check(alone, fed, list(outputs.values())):
            return f"{describe(node.name, node.op_type)} is not supported: {problem}"
    return None


def _value_infos(arrays: Arrays) -> list[onnx.ValueInfoProto]:
    return [value_info(spec) for spec in specs_of(arrays, arrays.values())]
