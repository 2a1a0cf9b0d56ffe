"""Keep ONNX Runtime from saturating, so that it can be the reference of a quantised model.

Without VNNI, it adds pairs of unsigned-by-signed byte products in 16 bits. Its unsigned kernels are
exact, and adding 128 to both the weights and their zero point changes no result.
"""

import copy

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from .weights import array_of, folder_of

# The positions of the activations' zero point, the weights, and the weights' zero point.
_PRODUCTS = {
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
    unsigned |= {node.output[2] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    places = []
    for number, node in enumerate(graph.node):
        if (positions := _PRODUCTS.get(node.op_type)) and len(node.input) > max(positions):
            zero, *of_weights = (node.input[position] for position in positions)
            if zero in unsigned and signed.issuperset(of_weights):
                places += [(number, position) for position in positions[1:]]
    if not places:
        return model
    model = copy.deepcopy(model)
    for name in {graph.node[number].input[position] for number, position in places}:
        shifted = array_of(tensors[name], folder_of(model)).astype(np.int16) + 128
        model.graph.initializer.append(
            numpy_helper.from_array(shifted.astype(np.uint8), f"{name}+128")
        )
    for number, position in places:
        model.graph.node[number].input[position] += "+128"
    return model
