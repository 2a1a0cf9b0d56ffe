"""The built-in models, by name. Importing this module does not import onnx."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

DESCRIPTIONS = {
    "alexnet": "AlexNet: five convolutions and three large dense layers",
    "densenet121": "DenseNet-121: 121 small convolutions on concatenated features",
    "inception_v1": "Inception v1 (GoogLeNet): parallel branches of convolutions",
    "inception_v2": "Inception v2: parallel branches with batch norm",
    "mobilenetv2": "MobileNetV2: inverted residuals with depthwise convolutions",
    "resnet18": "ResNet-18: residual blocks of 3x3 convolutions",
    "resnet50": "ResNet-50: residual bottleneck blocks",
    "shufflenet": "ShuffleNet: grouped convolutions with channel shuffles",
    "squeezenet": "SqueezeNet: small fire modules",
    "vgg19": "VGG-19: sixteen 3x3 convolutions and 575 MB of weights",
    "zfnet512": "ZFNet-512: five convolutions and three dense layers",
}


def _build(name: str) -> "ModelProto":
    from . import built as zoo_built
    from . import shipped as zoo_shipped

    builder = zoo_built.BUILDERS.get(name)
    model = builder() if builder else zoo_shipped.with_seeded_weights(name)
    model.graph.name = name
    return model


#: Each takes one 1x3x224x224 image. The weights are seeded random numbers, not trained ones.
MODELS: dict[str, Callable[[], "ModelProto"]] = {
    name: partial(_build, name) for name in DESCRIPTIONS
}
