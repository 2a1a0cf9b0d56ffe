"""VGG (Simonyan and Zisserman, 2015), without batch norm."""

import onnx

from .classifier import Classifier

#: The convolutions of each stage.
DEPTHS = {
    11: (1, 1, 2, 2, 2),
    13: (2, 2, 2, 2, 2),
    16: (2, 2, 3, 3, 3),
}
_WIDTHS = 64, 128, 256, 512, 512


def build(depth: int) -> onnx.ModelProto:
    net = Classifier()
    x = net.image
    for width, convolutions in zip(_WIDTHS, DEPTHS[depth], strict=True):
        for _ in range(convolutions):
            x = net.relu(net.conv(x, width, 3, bias=True))
        x = net.max_pool(x, 2)
    x = net.flatten(x, 7 * 7)
    for _ in range(2):
        x = net.relu(net.dense(x, 4096))
    return net.classify(x)
