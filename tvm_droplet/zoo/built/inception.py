"""Inception v3 (Szegedy et al., 2016), without the auxiliary classifier that only training uses."""

import onnx

from .classifier import Classifier, Features

_ROW, _COLUMN = (1, 7), (7, 1)


class _Inception(Classifier):
    def chain(self, x: Features, *layers: tuple[int, int | tuple[int, int]]) -> Features:
        """Convolutions that keep the grid, each given by its channels and window."""
        for channels, size in layers:
            x = self.relu(self.norm(self.conv(x, channels, size)))
        return x

    def unpadded(self, x: Features, channels: int, stride: int) -> Features:
        return self.relu(self.norm(self.conv(x, channels, 3, stride, padded=False)))

    def pooled(self, x: Features, channels: int) -> Features:
        x = self.apply("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
        return self.chain(x, (channels, 1))

    def forked(self, x: Features) -> list[Features]:
        return [self.chain(x, (384, size)) for size in ((1, 3), (3, 1))]


def build() -> onnx.ModelProto:
    net = _Inception(side=299)
    x = net.unpadded(net.unpadded(net.image, 32, 2), 32, 1)
    x = net.max_pool(net.chain(x, (64, 3)), 3)
    x = net.max_pool(net.unpadded(net.chain(x, (80, 1)), 192, 1), 3)
    for pooled in (32, 64, 64):  # 35 x 35
        x = net.concat(
            net.chain(x, (64, 1)),
            net.chain(x, (48, 1), (64, 5)),
            net.chain(x, (64, 1), (96, 3), (96, 3)),
            net.pooled(x, pooled),
        )
    x = net.concat(
        net.unpadded(x, 384, 2),
        net.unpadded(net.chain(x, (64, 1), (96, 3)), 96, 2),
        net.max_pool(x, 3),
    )
    for n in (128, 160, 160, 192):  # 17 x 17
        x = net.concat(
            net.chain(x, (192, 1)),
            net.chain(x, (n, 1), (n, _ROW), (192, _COLUMN)),
            net.chain(x, (n, 1), (n, _COLUMN), (n, _ROW), (n, _COLUMN), (192, _ROW)),
            net.pooled(x, 192),
        )
    x = net.concat(
        net.unpadded(net.chain(x, (192, 1)), 320, 2),
        net.unpadded(net.chain(x, (192, 1), (192, _ROW), (192, _COLUMN)), 192, 2),
        net.max_pool(x, 3),
    )
    for _ in range(2):  # 8 x 8
        x = net.concat(
            net.chain(x, (320, 1)),
            *net.forked(net.chain(x, (384, 1))),
            *net.forked(net.chain(x, (448, 1), (384, 3))),
            net.pooled(x, 192),
        )
    return net.pool_and_classify(x)
