"""The 48 kernels that the search is measured on: 32 from models, and 16 from elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tvm.tirx import PrimFunc

from benchmarks.kernels import suite_layers as layers
from benchmarks.kernels import suite_loops as loops
from tvm_droplet.zoo.kernels import make_kernel

_Suite = dict[str, Callable[[], PrimFunc]]

DEVELOPMENT: _Suite = {
    "resnet_stem": partial(layers.conv, 3, 64, 224, 7, stride=2),
    "resnet_3x3_stride": partial(layers.conv, 64, 128, 56, 3, stride=2),
    "resnet_1x1_residual": partial(layers.conv, 64, 256, 56, 1, then=layers.RESIDUAL),
    "resnet_1x1_deep": partial(layers.conv, 1024, 256, 14, 1),
    "resnet_winograd": partial(layers.winograd_product, 50, 128),
    "resnet_3x3_nhwc": partial(make_kernel, "conv2d_nhwc:channels=512,size=7,filters=512"),
    "resnet_3x3_nchw": partial(make_kernel, "conv2d_relu:channels=128,size=28,filters=128"),
    "mobilenet_depthwise": partial(layers.conv, 144, 144, 56, 3, groups=144),
    "mobilenet_project": partial(layers.conv, 144, 24, 56, 1),
    "efficientnet_depthwise": partial(layers.conv, 240, 240, 28, 5, groups=240, then=layers.SILU),
    "shufflenet_grouped": partial(layers.conv, 272, 272, 14, 1, groups=4),
    "whisper_conv1d": partial(layers.conv, 80, 384, 3000, 3, rank=1, then=layers.GELU),
    "unet_transposed": partial(layers.transposed_conv, 128, 64, 28),
    "classifier_1_row": partial(layers.linear, 1, 2048, 1000),
    "decoder_8_rows": partial(layers.linear, 8, 768, 2304),
    "minilm_gelu_128_rows": partial(layers.linear, 128, 384, 1536, then=layers.GELU),
    "vit_197_rows": partial(layers.linear, 197, 768, 768),
    "attention_scores": partial(layers.product, 12, 128, 32, 128),
    "attention_values": partial(layers.product, 6, 257, 257, 64),
    "softmax": partial(layers.softmax, 1536, 128),
    "layer_norm": partial(layers.layer_norm, 512, 768),
    "max_pool": partial(layers.pool, "MaxPool", 64, 112, 3, stride=2),
    "global_pool": partial(layers.pool, "AveragePool", 2048, 7, 7),
    "key_transpose": partial(layers.transpose, (1, 512, 12, 64), (0, 2, 3, 1)),
    "stencil_5x5": partial(make_kernel, "stencil:size=1028,radius=2"),
    "heat_3d": partial(loops.heat, 98),
    "box_blur": partial(make_kernel, "blur:height=1084,width=1924,window=5"),
    "sobel": partial(loops.sobel, 720, 1280),
    "squared_distances": partial(loops.distances, 500, 1000, 64, loops.squared),
    "gaussian_density": partial(loops.density, 1000, 2000),
    "contraction": partial(loops.einsum, "aebf,dfce->abcd", a=24, b=16, c=16, d=24, e=16, f=24),
    "gram_matrix": partial(loops.einsum, "ki,kj->ij", i=100, j=100, k=10000),
    "column_sums": partial(loops.einsum, "ij->j", i=4000, j=1000),
    "channel_sums": partial(loops.einsum, "ijc->c", i=720, j=1280, c=3),
    "min_plus": partial(loops.min_plus, 300),
    "block_matching": partial(loops.block_matching, 360, 640, 8, 16),
}

# Our side never runs on these while the search is being changed.
HELD_OUT: _Suite = {
    "alexnet_5x5": partial(layers.conv, 64, 192, 27, 5),
    "deeplab_dilated": partial(layers.conv, 256, 256, 33, 3, dilation=2),
    "convnext_depthwise": partial(layers.conv, 96, 96, 56, 7, groups=96),
    "squeezenet_classes": partial(layers.conv, 512, 1000, 13, 1),
    "bert_512_rows": partial(layers.linear, 512, 768, 768),
    "dino_scores": partial(layers.product, 6, 257, 64, 257),
    "vit_softmax": partial(layers.softmax, 12 * 197, 197),
    "inception_pool": partial(layers.pool, "AveragePool", 192, 35, 3),
    "harris_corners": partial(loops.harris, 600, 800),
    "manhattan_distances": partial(loops.distances, 300, 700, 100, abs),
    "tensor_times_matrix": partial(loops.einsum, "ikl,kj->ijl", i=60, j=70, k=90, l=110),
    "integer_filter": partial(loops.fir, 100_000, 63),
}

KERNELS = DEVELOPMENT | HELD_OUT
#: For the peers that take minutes on each.
SIXTEEN = list(KERNELS)[2::3]
