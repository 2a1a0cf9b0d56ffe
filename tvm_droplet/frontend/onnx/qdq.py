"""Join a convolution or a matmul with the dequantising of its operands."""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .graphs import attribute_values
from .weights import array_of

#: Our own operator. It has the attributes of the product and of the weights' dequantising, and
#: the product's operator in ``product``.
DEQUANTISED_PRODUCT = "DequantisedProduct"
#: Our own attribute, of a lookup whose table of four bits has been widened to bytes.
IS_UNPACKED = "is_unpacked"
_BYTES = TensorProto.INT8, TensorProto.UINT8
_NIBBLES: dict[int, type] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
_PLAIN_GEMM = {"transA": 0, "alpha": 1, "beta": 1}


def with_quantised_products(graph: onnx.GraphProto, folder: str) -> onnx.GraphProto:
    """The graph itself, if it dequantises nothing. The new nodes are for our converter alone."""
    if all(node.op_type not in ("DequantizeLinear", "GatherBlockQuantized") for node in graph.node):
        return graph
    graph = copy.deepcopy(graph)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    # ONNX Runtime has no products in float16, so its folding has put casts around them.
    widened = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Cast" and attribute_values(node)["to"] == TensorProto.FLOAT
    }
    for node in graph.node:
        settings = attribute_values(node)
        is_plain = all(settings.get(key, value) == value for key, value in _PLAIN_GEMM.items())
        if node.op_type not in ("Conv", "ConvTranspose", "MatMul", "Gemm") or not is_plain:
            continue
        x, w = makers.get(node.input[0]), makers.get(widened.get(node.input[1], node.input[1]))
        if w is None or not all(name in stored for name in filter(None, w.input)):
            continue
        if stored[w.input[0]].data_type not in (*_BYTES, *_NIBBLES):
            continue
        is_whole = x is not None and not attribute_values(x).get("block_size")
        is_whole = is_whole and x.input[1] in stored and np.prod(stored[x.input[1]].dims) == 1  # type: ignore[union-attr]
        weights = [_in_bytes(graph, stored, name, folder) for name in _three(w)]
        activations = _three(x) if x is not None and is_whole else [node.input[0], "", ""]
        node.input[:] = [*activations, *weights, *node.input[2:]]
        node.attribute.extend([*w.attribute, helper.make_attribute("product", node.op_type)])
        node.op_type = DEQUANTISED_PRODUCT
    _look_up_bytes(graph, stored, makers)
    for node in (node for node in graph.node if node.op_type == "GatherBlockQuantized"):
        if node.input[0] in stored and stored[node.input[0]].data_type in _NIBBLES:
            node.input[:] = [_in_bytes(graph, stored, name, folder) for name in node.input]
            node.attribute.append(helper.make_attribute(IS_UNPACKED, 1))
    return graph


def _look_up_bytes(
    graph: onnx.GraphProto, stored: dict[str, TensorProto], makers: dict[str, onnx.NodeProto]
) -> None:
    """A table with one scale stays small, if only the rows that are read are dequantised."""
    for position, node in reversed(list(enumerate(graph.node))):
        table = makers.get(node.input[0]) if node.op_type == "Gather" else None
        if table is None or not all(name in stored for name in filter(None, table.input)):
            continue
        if stored[table.input[0]].data_type in _BYTES and not stored[table.input[1]].dims:
            rows = copy.deepcopy(table)
            rows.input[0], rows.output[0] = f"{node.output[0]} in bytes", node.output[0]
            node.input[0], node.output[0] = table.input[0], rows.input[0]
            graph.node.insert(position + 1, rows)


def _three(node: onnx.NodeProto) -> list[str]:
    return [*node.input, ""][:3]


def _in_bytes(
    graph: onnx.GraphProto, stored: dict[str, TensorProto], name: str, folder: str
) -> str:
    """TVM has no tensors of four bits."""
    if name not in stored or stored[name].data_type not in _NIBBLES:
        return name
    if (wide := f"{name} in bytes") not in stored:
        array: np.ndarray = array_of(stored[name], folder).astype(_NIBBLES[stored[name].data_type])
        stored[wide] = numpy_helper.from_array(array, wide)
        graph.initializer.append(stored[wide])
    return wide
