"""The models that are built here as ONNX graphs, with a file for each family.

The layers are torchvision's. DenseNet-121, ResNet-50 and VGG-19 are missing from their families'
tables: those names mean the graphs that onnx ships, and work directories hold their tasks.
"""

from collections.abc import Callable
from functools import partial

import onnx

from . import densenet, inception, mobile, resnet, vgg

BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    **{f"densenet{depth}": partial(densenet.build, depth) for depth in densenet.DEPTHS},
    **{f"resnet{depth}": partial(resnet.build, depth) for depth in resnet.DEPTHS},
    **{f"vgg{depth}": partial(vgg.build, depth) for depth in vgg.DEPTHS},
    "inception_v3": inception.build,
    "mnasnet": mobile.mnasnet,
    "mobilenetv2": mobile.mobilenetv2,
}
