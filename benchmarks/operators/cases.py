"""Each operator at the sizes of real models, and with the attributes that change its work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from benchmarks.common.graphs import MICROSOFT, Graph

#: Adds its nodes to a graph, and returns the result or several.
Case = Callable[[Graph], str | Sequence[str]]
Cases = Iterator[tuple[str, Case]]

IMAGE, TOKENS, VOLUME = (1, 64, 56, 56), (1, 256, 768), (1, 32, 16, 32, 32)
_UNARY = """Abs Atan Asinh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Tan Tanh ThresholdedRelu"""
_FRACTIONS = "Acos Asin Atanh Log Sqrt"  # of numbers between 0 and 1
_BINARY = "Add Sub Mul Div Max Min Mean Sum PRelu Equal Greater GreaterOrEqual Less LessOrEqual"
_REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"


def on(operator: str, shape: Sequence[int], *constants: object, **attributes: Any) -> Case:
    """An operator with one input."""
    return lambda g: g.node(operator, g.input(*shape), *constants, **attributes)


def _fractions(g: Graph, *shape: int) -> str:
    return g.given(g.rng.uniform(0.05, 0.95, shape).astype("float32"))


def _truths(g: Graph, *shape: int) -> str:
    return g.given(g.integers(2, *shape, dtype="bool"))


def elementwise() -> Cases:
    for name in _UNARY.split():
        yield name, on(name, IMAGE)
    for name in _FRACTIONS.split():
        yield name, lambda g, name=name: g.node(name, _fractions(g, *IMAGE))
    for name in _BINARY.split():
        yield name, lambda g, name=name: g.node(name, g.input(*IMAGE), g.input(64, 1, 1))
    for name in "And", "Or", "Xor":
        yield name, lambda g, name=name: g.node(name, _truths(g, *IMAGE), _truths(g, *IMAGE))
    for name in "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod", "Div":
        yield f"{name} of integers", lambda g, x=name: g.node(x, g.given(g.integers(99, *IMAGE)), 7)
    yield "BitwiseNot", lambda g: g.BitwiseNot(g.given(g.integers(99, *IMAGE)))
    yield (
        "BitShift",
        lambda g: g.BitShift(
            g.given(g.integers(99, *IMAGE, dtype="uint32")), np.uint32(2), direction="LEFT"
        ),
    )
    yield "Not", lambda g: g.Not(_truths(g, *IMAGE))
    yield "Acosh", lambda g: g.Acosh(g.Add(_fractions(g, *IMAGE), 1.0))
    yield "Mod of floats", on("Mod", IMAGE, 0.3, fmod=1)
    yield "Pow by 2", on("Pow", IMAGE, 2.0)
    yield "Pow by 0.3", lambda g: g.Pow(_fractions(g, *IMAGE), 0.3)
    yield "Clip", on("Clip", IMAGE, 0.0, 6.0)
    yield "Gelu by tanh", on("Gelu", TOKENS, approximate="tanh")
    yield "Where", lambda g: g.Where(_truths(g, *IMAGE), g.input(*IMAGE), 0.0)
    for kind in "FLOAT16", "INT64", "BOOL":
        yield f"Cast to {kind.lower()}", on("Cast", IMAGE, to=getattr(TensorProto, kind))
    for name in "FastGelu", "BiasGelu":
        yield name, on(name, TOKENS, np.ones(768, "float32"), domain=MICROSOFT)
    yield "QuickGelu", on("QuickGelu", TOKENS, domain=MICROSOFT)


def reductions() -> Cases:
    for kind in _REDUCTIONS.split():
        yield f"Reduce{kind} of rows", on(f"Reduce{kind}", TOKENS, [-1])
    for kind in "Max", "Mean":
        yield f"Reduce{kind} of channels", on(f"Reduce{kind}", IMAGE, [1])
        yield f"Reduce{kind} of all", on(f"Reduce{kind}", IMAGE)
    yield "ReduceLogSum", lambda g: g.ReduceLogSum(_fractions(g, *TOKENS), [-1])
    for name in "Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "LpNormalization":
        yield f"{name} of rows", on(name, TOKENS, axis=-1)
    for name in "Softmax", "ArgMax":
        yield f"{name} of classes", on(name, (1, 21, 128, 128), axis=1)
        yield f"{name} of a vocabulary", on(name, (1, 151_936), axis=-1)
    yield "TopK of a detector", on("TopK", (1, 672_000), [300], outputs=2)
    yield "TopK of a vocabulary", on("TopK", (1, 50_257), [5], outputs=2)
    yield "TopK of neighbours", on("TopK", (1024, 1024), [20], largest=0, outputs=2)
    yield "TopK as a sort", on("TopK", (8, 4096), [4096], outputs=2)
    yield "TopK of channels", on("TopK", IMAGE, [4], axis=1, outputs=2)
    yield "CumSum of rows", on("CumSum", TOKENS, -1)
    yield "CumSum of columns", on("CumSum", TOKENS, 1, reverse=1)


def norms() -> Cases:
    ones, channels = np.ones(768, "float32"), np.ones(64, "float32")
    yield "LayerNormalization", on("LayerNormalization", TOKENS, ones, ones)
    yield "SimplifiedLayerNormalization", on("SimplifiedLayerNormalization", TOKENS, ones)
    for name in "SkipLayerNormalization", "SkipSimplifiedLayerNormalization":
        yield (
            name,
            lambda g, x=name: g.node(x, g.input(*TOKENS), g.input(*TOKENS), ones, domain=MICROSOFT),
        )
    yield "BatchNormalization", on("BatchNormalization", IMAGE, *[channels] * 4)
    yield "InstanceNormalization", on("InstanceNormalization", IMAGE, channels, channels)
    yield (
        "InstanceNormalization after Conv",
        lambda g: g.InstanceNormalization(
            g.Conv(g.input(1, 3, 256, 256), g.weights(32, 3, 3, 3), pads=[1] * 4),
            *[channels[:32]] * 2,
        ),
    )
    yield "GroupNormalization", on("GroupNormalization", IMAGE, channels, channels, num_groups=8)
    yield "MeanVarianceNormalization", on("MeanVarianceNormalization", IMAGE)
    yield "LRN", on("LRN", IMAGE, size=5)


def _convolution(operator: str, image: Sequence[int], filters: Sequence[int], **rest: Any) -> Case:
    return lambda g: g.node(operator, g.input(*image), g.weights(*filters), **rest)


def convolutions() -> Cases:
    same = {"auto_pad": "SAME_UPPER"}
    for label, image, filters, rest in [
        ("3x3", IMAGE, (64, 64, 3, 3), same),
        ("1x1", IMAGE, (256, 64, 1, 1), {}),
        ("7x7 of an image", (1, 3, 224, 224), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
        ("9x9 to an image", (1, 32, 128, 128), (3, 32, 9, 9), same),
        ("1x1 to a mask", (1, 32, 128, 128), (1, 32, 1, 1), {}),
        ("dilated", IMAGE, (64, 64, 3, 3), {"dilations": [4, 4], "pads": [4] * 4}),
        ("depthwise", IMAGE, (64, 1, 3, 3), {"group": 64, **same}),
        ("depthwise 31x31", IMAGE, (64, 1, 31, 31), {"group": 64, **same}),
        ("depthwise, doubling", IMAGE, (128, 1, 3, 3), {"group": 64, **same}),
        ("in groups of 4", (1, 128, 56, 56), (128, 4, 3, 3), {"group": 32, **same}),
        ("in 2 groups", (1, 256, 28, 28), (64, 128, 3, 3), {"group": 2, **same}),
        ("1-D", (1, 128, 2000), (128, 128, 7), {"dilations": [3], "pads": [9, 9]}),
        ("1-D to a signal", (1, 32, 40_000), (1, 32, 7), same),
        ("1-D of a signal", (1, 1, 48_000), (512, 1, 10), {"strides": [5]}),
        ("1-D depthwise", (1, 256, 500), (256, 1, 31), {"group": 256, **same}),
        ("3-D", VOLUME, (32, 32, 3, 3, 3), same),
        ("3-D of a scan", (1, 1, 32, 64, 64), (16, 1, 3, 3, 3), {"strides": [2] * 3}),
        ("3-D depthwise", VOLUME, (32, 1, 3, 3, 3), {"group": 32, **same}),
    ]:
        yield f"Conv {label}", _convolution("Conv", image, filters, **rest)
    doubling = {"strides": [2, 2], "pads": [1] * 4}
    for label, image, filters, rest in [
        ("2x2", IMAGE, (64, 32, 2, 2), {"strides": [2, 2]}),
        ("3x3", IMAGE, (64, 32, 3, 3), {**doubling, "output_padding": [1, 1]}),
        ("4x4", IMAGE, (64, 32, 4, 4), doubling),
        ("4x4 to an image", IMAGE, (64, 3, 4, 4), doubling),
        ("4x4 depthwise", IMAGE, (64, 1, 4, 4), {**doubling, "group": 64}),
        ("without a stride", IMAGE, (64, 64, 3, 3), {"dilations": [2, 2]}),
        ("of a vocoder", (1, 256, 200), (256, 128, 16), {"strides": [8], "pads": [4, 4]}),
        ("as an inverse STFT", (1, 514, 200), (514, 1, 512), {"strides": [128]}),
        ("3-D", (1, 64, 16, 24, 24), (64, 32, 2, 2, 2), {"strides": [2] * 3}),
    ]:
        yield f"ConvTranspose {label}", _convolution("ConvTranspose", image, filters, **rest)
    yield "Conv with computed filters", lambda g: g.Conv(g.input(*IMAGE), g.input(64, 64, 3, 3))
    yield (
        "DeformConv",
        lambda g: g.DeformConv(
            g.input(1, 64, 48, 48), g.weights(64, 64, 3, 3), g.input(1, 18, 48, 48), pads=[1] * 4
        ),
    )
    yield "Col2Im", on("Col2Im", (1, 16 * 9, 54 * 54), [56, 56], [3, 3])


def pooling() -> Cases:
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    for name in "MaxPool", "AveragePool", "LpPool":
        yield name, on(name, IMAGE, **window)
        yield f"Global{name}", on(f"Global{name}", IMAGE)
    for name in "MaxPool", "AveragePool":
        yield f"{name} 1-D", on(name, (1, 128, 2000), kernel_shape=[4], strides=[2])
        yield f"{name} 3-D", on(name, VOLUME, kernel_shape=[2] * 3, strides=[2] * 3)
    yield "MaxPool 13x13", on("MaxPool", (1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4)
    halves = {"kernel_shape": [2, 2], "strides": [2, 2]}
    yield "MaxPool with indices", on("MaxPool", IMAGE, outputs=2, **halves)
    yield (
        "MaxUnpool",
        lambda g: g.MaxUnpool(*g.MaxPool(g.input(*IMAGE), outputs=2, **halves), **halves),
    )


def _boxes(g: Graph, count: int) -> np.ndarray:
    corners = g.rng.uniform(0, 120, (count, 2))
    return np.hstack([corners, corners + g.rng.uniform(8, 100, (count, 2))]).astype("float32")


def resampling() -> Cases:
    for mode in "nearest", "linear", "cubic":
        for label, shape, scale in ("up", (1, 64, 28, 28), 2.0), ("down", (1, 3, 480, 640), 0.4):
            yield (
                f"Resize {mode}, {label}",
                on("Resize", shape, "", [1, 1, scale, scale], mode=mode),
            )
        yield (
            f"GridSample {mode}",
            lambda g, mode=mode: g.GridSample(
                g.input(*IMAGE), g.Tanh(g.input(1, 56, 56, 2)), mode=mode
            ),
        )
    yield (
        "GridSample of an image",
        lambda g: g.GridSample(
            g.input(1, 3, 256, 256), g.Tanh(g.input(1, 256, 256, 2)), padding_mode="border"
        ),
    )
    yield (
        "Resize antialiased",
        on("Resize", (1, 3, 480, 640), "", "", [1, 3, 224, 224], mode="linear", antialias=1),
    )
    yield "Resize 1-D", on("Resize", (1, 128, 500), "", [1, 1, 4.0], mode="linear")
    yield "Resize 3-D", on("Resize", (1, 16, 8, 16, 16), "", [1, 1, 2, 2, 2.0], mode="linear")
    yield "AffineGrid", on("AffineGrid", (1, 2, 3), [1, 3, 256, 256])
    bins = {"output_height": 7, "output_width": 7, "spatial_scale": 0.25}
    for label, rest in ("adaptive", {}), ("with 2 samples", {"sampling_ratio": 2}):
        yield (
            f"RoiAlign {label}",
            lambda g, rest=rest: g.RoiAlign(
                g.input(*IMAGE), g.given(_boxes(g, 100)), np.zeros(100, "int64"), **bins, **rest
            ),
        )
    yield (
        "MaxRoiPool",
        lambda g: g.MaxRoiPool(
            g.input(*IMAGE),
            g.given(np.pad(_boxes(g, 100), [(0, 0), (1, 0)])),
            pooled_shape=[7, 7],
            spatial_scale=0.25,
        ),
    )


def moves() -> Cases:
    yield "Transpose of a matrix", on("Transpose", (768, 768))
    yield "Transpose of heads", on("Transpose", (1, 256, 12, 64), perm=[0, 2, 1, 3])
    yield "Transpose to channels last", on("Transpose", IMAGE, perm=[0, 2, 3, 1])
    yield "Transpose of pixels", on("Transpose", (1, 480, 640, 3), perm=[0, 3, 1, 2])
    for axis in 1, 3:
        yield (
            f"Concat on axis {axis}",
            lambda g, axis=axis: g.Concat(g.input(*IMAGE), g.input(*IMAGE), axis=axis),
        )
    yield "Split", on("Split", TOKENS, axis=-1, num_outputs=3, outputs=3)
    yield "Slice with steps", on("Slice", (1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2])
    yield "Slice backwards", on("Slice", TOKENS, [-1], [-999], [2], [-1])
    for mode in "constant", "reflect", "edge", "wrap":
        yield f"Pad {mode}", on("Pad", IMAGE, [0, 0, 2, 2] * 2, mode=mode)
    yield "Tile", on("Tile", (1, 64, 28, 28), [1, 2, 2, 2])
    yield "Expand", on("Expand", (1, 1, 256, 256), [1, 12, 256, 256])
    yield "DepthToSpace", on("DepthToSpace", IMAGE, blocksize=2, mode="CRD")
    yield "SpaceToDepth", on("SpaceToDepth", IMAGE, blocksize=2)
    yield "Trilu", on("Trilu", (12, 256, 256))
    yield "CenterCropPad", on("CenterCropPad", (3, 480, 640), [3, 400, 400])
    yield (
        "ReverseSequence",
        lambda g: g.ReverseSequence(g.input(100, 8, 256), g.given(g.integers(100, 8) + 1)),
    )


def indexing() -> Cases:
    yield "Gather of rows", lambda g: g.Gather(g.weights(5000, 768), g.given(g.integers(5000, 512)))
    yield "Gather of columns", lambda g: g.Gather(g.input(*TOKENS), g.integers(768, 500), axis=2)
    yield (
        "GatherElements",
        lambda g: g.GatherElements(
            g.input(12, 128, 512), g.given(g.integers(512, 12, 128, 128)), axis=2
        ),
    )
    yield "GatherND", lambda g: g.GatherND(g.input(64, 64, 128), g.given(g.integers(64, 2000, 2)))
    yield (
        "ScatterElements",
        lambda g: g.ScatterElements(
            g.input(1000, 64),
            g.given(g.integers(1000, 5000, 64)),
            g.input(5000, 64),
            reduction="add",
        ),
    )
    yield (
        "ScatterND",
        lambda g: g.ScatterND(
            g.input(2000, 256), g.rng.permutation(2000)[:500, None], g.input(500, 256)
        ),
    )
    yield "OneHot", lambda g: g.OneHot(g.given(g.integers(256, 1000)), 256, [0.0, 1.0])


def products() -> Cases:
    yield "MatMul", lambda g: g.MatMul(g.input(*TOKENS), g.weights(768, 768))
    yield "MatMul of one row", lambda g: g.MatMul(g.input(1, 768), g.weights(768, 3072))
    yield "MatMul of one column", lambda g: g.MatMul(g.input(2048, 768), g.weights(768, 1))
    yield "MatMul, weights first", lambda g: g.MatMul(g.weights(80, 257), g.input(1, 257, 1000))
    yield "MatMul of two inputs", lambda g: g.MatMul(g.input(12, 197, 64), g.input(12, 64, 197))
    yield (
        "Gemm, transposed",
        lambda g: g.Gemm(g.input(512, 256), g.input(256, 512), transA=1, transB=1),
    )
    yield (
        "FusedMatMul",
        lambda g: g.FusedMatMul(
            g.input(12, 128, 64), g.input(12, 128, 64), transB=1, alpha=0.125, domain=MICROSOFT
        ),
    )
    for equation, shapes in {
        "bsnh,btnh->bnst": [(1, 256, 8, 64)] * 2,
        "bnst,btnh->bsnh": [(1, 8, 256, 256), (1, 256, 8, 64)],
        "bqc,bchw->bqhw": [(1, 100, 64), IMAGE],
        "bhwc,hkc->bhwk": [(12, 14, 14, 64), (14, 14, 64)],
        "ij,jk,kl->il": [(128, 128)] * 3,
        "i,j->ij": [(512,), (512,)],
    }.items():
        yield (
            f"Einsum {equation}",
            lambda g, equation=equation, shapes=shapes: g.Einsum(
                *(g.input(*shape) for shape in shapes), equation=equation
            ),
        )
    yield (
        "MultiHeadAttention",
        lambda g: g.MultiHeadAttention(
            *(g.input(*TOKENS) for _ in "qkv"), num_heads=12, domain=MICROSOFT
        ),
    )
    yield (
        "RotaryEmbedding",
        lambda g: g.RotaryEmbedding(
            *(g.input(*TOKENS), np.arange(256)[None], g.weights(256, 32), g.weights(256, 32)),
            domain=MICROSOFT,
        ),
    )
    window = np.hanning(400).astype("float32")
    yield "STFT", on("STFT", (1, 48_000, 1), 160, window)
    yield "STFT of 1024", on("STFT", (1, 48_000, 1), 256, "", 1024)
    yield "DFT", on("DFT", (64, 256, 2))
    yield "DFT of 4096", on("DFT", (4, 4096, 1), onesided=1)


def recurrent() -> Cases:
    def layer(name: str, batch: int, size: int, sides: int, **rest: Any) -> Case:
        rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[name] * size
        return lambda g: g.node(
            *(name, g.input(100, batch, 128)),
            *(g.weights(sides, rows, depth, terms=depth) for depth in (128, size)),
            g.weights(sides, 2 * rows),
            hidden_size=size,
            direction="bidirectional" if sides == 2 else "forward",
            **rest,
        )

    yield "RNN", layer("RNN", 1, 128, 1)
    yield "GRU", layer("GRU", 1, 128, 1, linear_before_reset=1)
    yield "GRU of a batch", layer("GRU", 8, 128, 2)
    yield "LSTM", layer("LSTM", 1, 256, 2)
    yield "LSTM, small", layer("LSTM", 1, 48, 2)
    yield "LSTM of a batch", layer("LSTM", 8, 256, 1)


def quantised() -> Cases:
    scale, zero = np.float32(0.03), np.uint8(128)

    def through(operator: str, filters: Sequence[int], **rest: Any) -> Case:
        def case(g: Graph) -> str:
            x = g.DequantizeLinear(g.QuantizeLinear(g.input(*IMAGE), scale, zero), scale, zero)
            weights = g.DequantizeLinear(g.integers(99, *filters, dtype="int8") - 49, 1e-3)
            result = g.QuantizeLinear(g.node(operator, x, weights, **rest), scale, zero)
            return g.DequantizeLinear(result, scale, zero)

        return case

    def in_bytes(g: Graph, *shape: int) -> str:
        return g.given(g.integers(256, *shape, dtype="uint8"))

    yield "QuantizeLinear", on("QuantizeLinear", IMAGE, scale, zero)
    yield "DequantizeLinear", lambda g: g.DequantizeLinear(in_bytes(g, *IMAGE), scale, zero)
    yield "DynamicQuantizeLinear", on("DynamicQuantizeLinear", TOKENS, outputs=3)
    yield "Conv, quantised", through("Conv", (64, 64, 3, 3), pads=[1] * 4)
    yield "Conv in groups, quantised", through("Conv", (64, 16, 3, 3), pads=[1] * 4, group=4)
    yield "ConvTranspose, quantised", through("ConvTranspose", (64, 32, 4, 4), strides=[2, 2])
    yield (
        "MatMulInteger",
        lambda g: g.MatMulInteger(
            in_bytes(g, *TOKENS), g.integers(50, 768, 768, dtype="int8"), zero
        ),
    )
    yield (
        "MatMulNBits",
        lambda g: g.MatMulNBits(
            *(g.input(1, 1024), g.integers(256, 1024, 32, 16, dtype="uint8"), g.weights(1024, 32)),
            **{"K": 1024, "N": 1024, "bits": 4, "block_size": 32, "domain": MICROSOFT},
        ),
    )
    for name in "QLinearAdd", "QLinearMul":
        yield (
            name,
            lambda g, name=name: g.node(
                *(name, in_bytes(g, *IMAGE), scale, zero, in_bytes(g, *IMAGE), scale, zero),
                *(4 * scale, zero),
                domain=MICROSOFT,
            ),
        )
    for name in "QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool":
        yield (
            name,
            lambda g, name=name: g.node(
                name, in_bytes(g, *IMAGE), scale, zero, scale, zero, domain=MICROSOFT
            ),
        )


FAMILIES = (
    *(elementwise, reductions, norms, convolutions, pooling, resampling),
    *(moves, indexing, products, recurrent, quantised),
)
CASES: dict[str, Case] = {name: case for family in FAMILIES for name, case in family()}
