"""Layers with seeded weights, collected into an ONNX graph."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..weights import Weights

_CLASSES = 1000


class Features(NamedTuple):
    name: str
    channels: int


class Classifier:
    """A network from one image to class scores. Weights are drawn in the order of the calls."""

    image = Features("input", 3)

    def __init__(self, side: int = 224) -> None:
        self._image_shape = [1, self.image.channels, side, side]
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._weights = Weights()

    def apply(
        self, operator: str, x: Features, *others: Features | np.ndarray, **attributes: Any
    ) -> Features:
        name = f"{operator.lower()}{len(self._nodes)}"
        inputs = [x.name]
        for other in others:
            if isinstance(other, np.ndarray):
                self._constants.append(numpy_helper.from_array(other, f"{name}_{len(inputs)}"))
                inputs.append(self._constants[-1].name)
            else:
                inputs.append(other.name)
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return Features(name, x.channels)

    def conv(
        self,
        x: Features,
        channels: int,
        size: int | tuple[int, int],
        stride: int = 1,
        *,
        groups: int = 1,
        padded: bool = True,
        bias: bool = False,
    ) -> Features:
        window = (size, size) if isinstance(size, int) else size
        weights = [self._weights.kernel([channels, x.channels // groups, *window])]
        if bias:
            weights.append(self._weights.shift([channels]))
        pads = [length // 2 if padded else 0 for length in window] * 2
        x = self.apply("Conv", x, *weights, strides=[stride] * 2, pads=pads, group=groups)
        return Features(x.name, channels)

    def norm(self, x: Features, gain: float = 1.0) -> Features:
        weights, shape = self._weights, [x.channels]
        scale, variance = weights.scale(shape, gain), weights.scale(shape)
        bias, mean = weights.shift(shape), weights.shift(shape)
        return self.apply("BatchNormalization", x, scale, bias, mean, variance)

    def relu(self, x: Features) -> Features:
        return self.apply("Relu", x)

    def relu6(self, x: Features) -> Features:
        return self.apply("Clip", x, np.array(0, "float32"), np.array(6, "float32"))

    def max_pool(self, x: Features, size: int, pad: int = 0) -> Features:
        return self.apply("MaxPool", x, kernel_shape=[size] * 2, strides=[2, 2], pads=[pad] * 4)

    def concat(self, *parts: Features) -> Features:
        joined = self.apply("Concat", *parts, axis=1)
        return Features(joined.name, sum(part.channels for part in parts))

    def flatten(self, x: Features, pixels: int) -> Features:
        return Features(self.apply("Flatten", x).name, x.channels * pixels)

    def dense(self, x: Features, channels: int) -> Features:
        kernel = self._weights.kernel([channels, x.channels])
        x = self.apply("Gemm", x, kernel, self._weights.shift([channels]), transB=1)
        return Features(x.name, channels)

    def pool_and_classify(self, x: Features) -> onnx.ModelProto:
        return self.classify(self.flatten(self.apply("GlobalAveragePool", x), 1))

    def classify(self, x: Features) -> onnx.ModelProto:
        self.dense(x, _CLASSES)
        self._nodes[-1].output[0] = "output"
        graph = helper.make_graph(
            self._nodes,
            "classifier",
            [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, self._image_shape)],
            [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1, _CLASSES])],
            self._constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
