"""The real graphs that the onnx package ships without weights, given seeded ones."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ..errors import InputError
from .weights import RESIDUAL_GAIN, Weights

_FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def with_seeded_weights(name: str) -> onnx.ModelProto:
    path = next(_FOLDER.glob(f"light*_{name}.onnx"), None)
    if path is None:
        raise InputError(f"onnx {onnx.__version__} does not ship the graph of {name}")
    model = onnx.load(path)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # Most weights are stood in for by nodes that fill their shape with one value.
    shapes = {key: array.shape for key, array in stored.items() if array.dtype == np.float32}
    fillers = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    shapes |= {node.output[0]: tuple(stored[node.input[0]].tolist()) for node in fillers}
    for node in fillers:
        graph.node.remove(node)
    readers = {value: (node, i) for node in graph.node for i, value in enumerate(node.input)}
    for value in [value for value in graph.input if value.name in stored]:
        graph.input.remove(value)
    del graph.initializer[:]
    weights = Weights()
    for key in readers:
        array = _draw(weights, key, shapes[key], readers) if key in shapes else stored.get(key)
        if array is not None:
            graph.initializer.append(numpy_helper.from_array(array, key))
    model.ir_version = max(model.ir_version, 4)  # earlier ones list every weight as an input
    return model


def _draw(
    weights: Weights,
    name: str,
    shape: tuple[int, ...],
    readers: dict[str, tuple[onnx.NodeProto, int]],
) -> np.ndarray:
    """Values that suit the part which the weight plays."""
    node, position = readers[name]
    while node.op_type in ("Reshape", "Unsqueeze"):
        node, position = readers[node.output[0]]
    if node.op_type == "Conv" and position == 1:
        return weights.kernel(shape)
    if node.op_type == "Gemm" and position == 1:
        kernel = weights.kernel(shape[-2:]).reshape(shape)
        # Large scores would saturate the softmax, and hide errors in all but the best class.
        return kernel * 0.25 if readers[node.output[0]][0].op_type == "Softmax" else kernel
    if node.op_type == "BatchNormalization" and position == 1:
        following, _ = readers[node.output[0]]
        return weights.scale(shape, RESIDUAL_GAIN if following.op_type in ("Sum", "Concat") else 1)
    if node.op_type == "Mul" or (node.op_type == "BatchNormalization" and position == 4):
        return weights.scale(shape)
    return weights.shift(shape)
