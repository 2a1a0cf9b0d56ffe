"""DenseNet-BC (Huang et al., 2017)."""

import onnx

from .classifier import Classifier, Features

#: The channels that a layer adds, and the layers of each block.
DEPTHS = {
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
    201: (32, (6, 12, 48, 32)),
}


def build(depth: int) -> onnx.ModelProto:
    growth, blocks = DEPTHS[depth]
    net = Classifier()

    def layer(x: Features, channels: int, size: int) -> Features:
        return net.conv(net.relu(net.norm(x)), channels, size)

    x = net.max_pool(net.relu(net.norm(net.conv(net.image, 2 * growth, 7, 2))), 3, pad=1)
    for block, layers in enumerate(blocks):
        if block:
            x = layer(x, x.channels // 2, 1)
            x = net.apply("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
        for _ in range(layers):
            x = net.concat(x, layer(layer(x, 4 * growth, 1), growth, 3))
    return net.pool_and_classify(net.relu(net.norm(x)))
