"""Keep ONNX Runtime from saturating, so that it can be the reference of a quantised model.

Without VNNI, it adds pairs of unsigned-by-signed byte products in 16 bits. Its unsigned kernels are
exact, and adding 128 to both the weights and their zero point changes no result.
"""

import copy

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from .graphs import attribute_values
from .weights import array_of, folder_of

# The positions of the activations' zero point, the weights, and the weights' zero point.
_PRODUCTS = {
    "ConvInteger": (2, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "QGemm": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, if it has no such product."""
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    signed = {name for name, tensor in tensors.items() if tensor.data_type == TensorProto.INT8}
    unsigned = {name for name, tensor in tensors.items() if tensor.data_type == TensorProto.UINT8}
    unsigned |= _computed_unsigned(graph)
    places = []
    for number, node in enumerate(graph.node):
        if positions := _PRODUCTS.get(node.op_type):
            zero, *of_weights = ([*node.input, *[""] * 4][position] for position in positions)
            if (zero or node.input[0]) in unsigned and signed.issuperset(filter(None, of_weights)):
                places.append((number, dict(zip(positions[1:], of_weights, strict=True))))
    if not places:
        return model
    model = copy.deepcopy(model)
    for name in {name for _, operands in places for name in operands.values()}:
        values = array_of(tensors[name], folder_of(model)) if name else np.zeros(())
        shifted = (values.astype(np.int16) + 128).astype(np.uint8)
        model.graph.initializer.append(numpy_helper.from_array(shifted, f"{name}+128"))
    for number, operands in places:
        inputs = model.graph.node[number].input
        for position, name in operands.items():
            inputs.extend([""] * (position + 1 - len(inputs)))
            inputs[position] = f"{name}+128"
    return model


def _computed_unsigned(graph: onnx.GraphProto) -> set[str]:
    stated = (*graph.input, *graph.value_info)
    found = {v.name for v in stated if v.type.tensor_type.elem_type == TensorProto.UINT8}
    for node in graph.node:
        is_plain = node.op_type == "QuantizeLinear" and not any(node.input[2:])
        kind = attribute_values(node).get("output_dtype") if is_plain else None
        if node.op_type == "DynamicQuantizeLinear" or (is_plain and kind != TensorProto.INT8):
            found.update(node.output)
    return found
