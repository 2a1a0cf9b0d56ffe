"""The built-in models, by name. Importing this module does not import onnx."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

DESCRIPTIONS = {
    "alexnet": "AlexNet: five convolutions and three large dense layers",
    "densenet121": "DenseNet-121: 121 small convolutions on concatenated features",
    "densenet161": "DenseNet-161: the widest DenseNet, which adds 48 channels with each layer",
    "densenet169": "DenseNet-169: DenseNet-121 with more layers in its last two blocks",
    "densenet201": "DenseNet-201: the deepest DenseNet, and the model with the most tasks",
    "googlenet": "GoogLeNet: another name for inception_v1",
    "inception_v1": "Inception v1 (GoogLeNet): parallel branches of convolutions",
    "inception_v2": "Inception v2: parallel branches with batch norm",
    "inception_v3": "Inception v3: branches with 1x7 and 7x1 convolutions, on a 299x299 image",
    "mnasnet": "MnasNet-B1: inverted residuals with 3x3 and 5x5 depthwise convolutions",
    "mobilenetv2": "MobileNetV2: inverted residuals with depthwise convolutions",
    "resnet18": "ResNet-18: residual blocks of 3x3 convolutions",
    "resnet34": "ResNet-34: twice the blocks of ResNet-18",
    "resnet50": "ResNet-50: residual bottleneck blocks",
    "resnet101": "ResNet-101: 33 bottleneck blocks",
    "resnet152": "ResNet-152: 50 bottleneck blocks",
    "shufflenet": "ShuffleNet: grouped convolutions with channel shuffles",
    "squeezenet": "SqueezeNet: small fire modules",
    "vgg11": "VGG-11: eight 3x3 convolutions and 531 MB of weights",
    "vgg13": "VGG-13: ten 3x3 convolutions and 532 MB of weights",
    "vgg16": "VGG-16: thirteen 3x3 convolutions and 553 MB of weights",
    "vgg19": "VGG-19: sixteen 3x3 convolutions and 575 MB of weights",
    "zfnet512": "ZFNet-512: five convolutions and three dense layers",
}
_SHIPPED_AS = {"googlenet": "inception_v1"}


def _build(name: str) -> "ModelProto":
    from . import built as zoo_built
    from . import shipped as zoo_shipped

    builder = zoo_built.BUILDERS.get(name)
    model = builder() if builder else zoo_shipped.with_seeded_weights(_SHIPPED_AS.get(name, name))
    model.graph.name = name
    return model


#: Each takes one image. The weights are seeded random numbers, not trained ones.
MODELS: dict[str, Callable[[], "ModelProto"]] = {
    name: partial(_build, name) for name in DESCRIPTIONS
}
