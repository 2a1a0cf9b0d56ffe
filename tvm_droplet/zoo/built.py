"""ResNet-18 and MobileNetV2 as ONNX graphs."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .weights import Weights

_CLASSES = 1000
# Expansion, channels, blocks and first stride of each stage (Sandler et al., 2018, table 2).
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class _Features(NamedTuple):
    name: str
    channels: int


class _Classifier:
    """Collects the layers of a network from one image to class scores."""

    image = _Features("input", 3)

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._weights = Weights()

    def apply(
        self, operator: str, x: _Features, *others: _Features | np.ndarray, **attributes: Any
    ) -> _Features:
        name = f"{operator.lower()}{len(self._nodes)}"
        inputs = [x.name]
        for other in others:
            if isinstance(other, np.ndarray):
                self._constants.append(numpy_helper.from_array(other, f"{name}_{len(inputs)}"))
                inputs.append(self._constants[-1].name)
            else:
                inputs.append(other.name)
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return _Features(name, x.channels)

    def conv_norm(
        self,
        x: _Features,
        channels: int,
        size: int,
        stride: int = 1,
        *,
        groups: int = 1,
        residual: bool = False,
    ) -> _Features:
        weights, shape = self._weights, [channels]
        kernel = weights.kernel([channels, x.channels // groups, size, size])
        x = self.apply("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        scale, variance = weights.scale(shape, residual=residual), weights.scale(shape)
        bias, mean = weights.shift(shape), weights.shift(shape)
        x = self.apply("BatchNormalization", x, scale, bias, mean, variance)
        return _Features(x.name, channels)

    def relu6(self, x: _Features) -> _Features:
        return self.apply("Clip", x, np.array(0, "float32"), np.array(6, "float32"))

    def finish(self, x: _Features) -> onnx.ModelProto:
        x = self.apply("Flatten", self.apply("GlobalAveragePool", x))
        kernel = self._weights.kernel([_CLASSES, x.channels])
        self.apply("Gemm", x, kernel, self._weights.shift([_CLASSES]), transB=1)
        self._nodes[-1].output[0] = "output"
        graph = helper.make_graph(
            self._nodes,
            "classifier",
            [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1, _CLASSES])],
            self._constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet18() -> onnx.ModelProto:
    net = _Classifier()
    x = net.apply("Relu", net.conv_norm(net.image, 64, 7, 2))
    x = net.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if channels == x.channels else 2
        branch = net.apply("Relu", net.conv_norm(x, channels, 3, stride))
        branch = net.conv_norm(branch, channels, 3, residual=True)
        shortcut = x if stride == 1 else net.conv_norm(x, channels, 1, stride)
        x = net.apply("Relu", net.apply("Add", branch, shortcut))
    return net.finish(x)


def mobilenetv2() -> onnx.ModelProto:
    net = _Classifier()
    x = net.relu6(net.conv_norm(net.image, 32, 3, 2))
    for expansion, channels, blocks, first_stride in _MOBILENET_STAGES:
        for block in range(blocks):
            wide, repeated = x.channels * expansion, block > 0
            branch = x if expansion == 1 else net.relu6(net.conv_norm(x, wide, 1))
            stride = 1 if repeated else first_stride
            branch = net.relu6(net.conv_norm(branch, wide, 3, stride, groups=wide))
            branch = net.conv_norm(branch, channels, 1, residual=repeated)
            x = net.apply("Add", branch, x) if repeated else branch
    return net.finish(net.relu6(net.conv_norm(x, 1280, 1)))


BUILDERS = {"mobilenetv2": mobilenetv2, "resnet18": resnet18}
