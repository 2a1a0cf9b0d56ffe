"""ResNet (He et al., 2016). A bottleneck has its stride on the 3x3 convolution."""

import math

import onnx

from ..weights import RESIDUAL_GAIN
from .classifier import Classifier, Features

_WIDTHS = 64, 128, 256, 512
_BLOCKS_AT_FULL_GAIN = 8


def _basic(net: Classifier, x: Features, width: int, stride: int) -> Features:
    x = net.relu(net.norm(net.conv(x, width, 3, stride)))
    return net.conv(x, width, 3)


def _bottleneck(net: Classifier, x: Features, width: int, stride: int) -> Features:
    x = net.relu(net.norm(net.conv(x, width, 1)))
    x = net.relu(net.norm(net.conv(x, width, 3, stride)))
    return net.conv(x, 4 * width, 1)


#: The kind of block, and how many each stage has.
DEPTHS = {
    18: (_basic, (2, 2, 2, 2)),
    34: (_basic, (3, 4, 6, 3)),
    101: (_bottleneck, (3, 4, 23, 3)),
    152: (_bottleneck, (3, 8, 36, 3)),
}


def build(depth: int) -> onnx.ModelProto:
    branch_of, stages = DEPTHS[depth]
    # All the branches together add the same variance at every depth.
    gain = RESIDUAL_GAIN * math.sqrt(_BLOCKS_AT_FULL_GAIN / sum(stages))
    net = Classifier()
    x = net.max_pool(net.relu(net.norm(net.conv(net.image, 64, 7, 2))), 3, pad=1)
    for stage, (width, blocks) in enumerate(zip(_WIDTHS, stages, strict=True)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            branch = net.norm(branch_of(net, x, width, stride), gain)
            if branch.channels != x.channels:
                x = net.norm(net.conv(x, branch.channels, 1, stride))
            x = net.relu(net.apply("Add", branch, x))
    return net.pool_and_classify(x)
