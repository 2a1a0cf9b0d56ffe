"""Inverted residuals: MobileNetV2 (Sandler et al., 2018) and MnasNet-B1 (Tan et al., 2019)."""

import math
from collections.abc import Callable, Sequence

import onnx

from ..weights import RESIDUAL_GAIN
from .classifier import Classifier, Features

# Each stage's expansion, channels, blocks, first stride and depthwise window.
_MOBILENET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
_MNASNET_STAGES = (
    (1, 16, 1, 1, 3),
    (3, 24, 3, 2, 3),
    (3, 40, 3, 2, 5),
    (6, 80, 3, 2, 5),
    (6, 96, 2, 1, 3),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def mobilenetv2() -> onnx.ModelProto:
    return _build(_MOBILENET_STAGES, Classifier.relu6, 1.0)


def mnasnet() -> onnx.ModelProto:
    # A projection has no ReLU to halve its variance, and nothing here clips what that adds up to.
    return _build(_MNASNET_STAGES, Classifier.relu, math.sqrt(0.5))


def _build(
    stages: Sequence[tuple[int, int, int, int, int]],
    activation: Callable[[Classifier, Features], Features],
    projection_gain: float,
) -> onnx.ModelProto:
    net = Classifier()

    def layer(x: Features, channels: int, size: int, stride: int = 1, groups: int = 1) -> Features:
        return activation(net, net.norm(net.conv(x, channels, size, stride, groups=groups)))

    x = layer(net.image, 32, 3, 2)
    for expansion, channels, blocks, first_stride, size in stages:
        for block in range(blocks):
            wide, repeated = x.channels * expansion, block > 0
            branch = x if expansion == 1 else layer(x, wide, 1)
            branch = layer(branch, wide, size, 1 if repeated else first_stride, groups=wide)
            gain = projection_gain * (RESIDUAL_GAIN if repeated else 1.0)
            branch = net.norm(net.conv(branch, channels, 1), gain)
            x = net.apply("Add", branch, x) if repeated else branch
    return net.pool_and_classify(layer(x, 1280, 1))
