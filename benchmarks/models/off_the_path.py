"""Five networks that are no classifiers or transformers, after a minute, beside ONNX Runtime.

The vocoder is a trained Piper voice's. The others have seeded weights. Runs that are done are kept
in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from scipy.stats import gmean

import tvm_droplet
from benchmarks.common.graphs import Graph
from benchmarks.common.kept import THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned
from benchmarks.models.peers import ORT, OURS, in_rounds, kept, ratio
from tvm_droplet.frontend.onnx.cutting import Part, cut
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.inputs import draw_inputs

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _conv(g: Graph, x: str, channels: int, filters: int, size: int, **rest: object) -> str:
    weights = g.weights(filters, channels // rest.get("group", 1), size, size) * np.float32(1.4)
    return g.Conv(x, weights, g.weights(filters, terms=100), **{"pads": [size // 2] * 4} | rest)


def _doubled(g: Graph, x: str, channels: int, size: int, **rest: object) -> str:
    weights = g.weights(channels, channels // 2, size, size, terms=channels)
    return g.ConvTranspose(x, weights, g.weights(channels // 2, terms=100), strides=[2, 2], **rest)


def _halved(g: Graph, x: str, across: int = 2) -> str:
    return g.MaxPool(x, kernel_shape=[2, across], strides=[2, across])


def vocoder() -> onnx.ModelProto:
    """All that follows the last layer that gives frames: what `--start-at` compiles."""
    from huggingface_hub import hf_hub_download

    voice = onnx.load(hf_hub_download(*_VOICE))
    first = next(node for node in voice.graph.node if "/dec/conv_pre/" in node.name)
    part = cut(voice, Part(starts=[first.input[0]]))
    part.graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info(
            first.input[0], onnx.TensorProto.FLOAT, [1, 192, "frames"]
        )
    )
    return part


def unet() -> onnx.ModelProto:
    """Ronneberger, Fischer and Brox (2015), padded, with half the channels."""
    g, shortcuts, channels = Graph(17), [], 3
    x = g.input(1, 3, 256, 256)

    def twice(x: str, channels: int, filters: int) -> str:
        return g.Relu(_conv(g, g.Relu(_conv(g, x, channels, filters, 3)), filters, filters, 3))

    for filters in 32, 64, 128, 256:
        shortcuts.append(twice(x, channels, filters))
        x, channels = _halved(g, shortcuts[-1]), filters
    x, channels = twice(x, channels, 512), 512
    for shortcut in reversed(shortcuts):
        joined = g.Concat(_doubled(g, x, channels, 2), shortcut, axis=1)
        x, channels = twice(joined, channels, channels // 2), channels // 2
    return g.model(g.Sigmoid(_conv(g, x, channels, 1, 1)))


def resnext50() -> onnx.ModelProto:
    """Xie et al. (2017), 32x4d, with its batch norms folded."""
    g, channels = Graph(17), 64
    x = g.Relu(_conv(g, g.input(1, 3, 224, 224), 3, 64, 7, strides=[2, 2]))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, strides = 128 << stage, [2 if stage and not block else 1] * 2
            y = g.Relu(_conv(g, x, channels, width, 1))
            y = g.Relu(_conv(g, y, width, width, 3, group=32, strides=strides))
            y = g.Conv(y, g.weights(2 * width, width, 1, 1, terms=16 * width))
            x = x if block else _conv(g, x, channels, 2 * width, 1, strides=strides)
            x, channels = g.Relu(g.Add(x, y)), 2 * width
    features = g.Flatten(g.GlobalAveragePool(x))
    return g.model(g.Gemm(features, g.weights(1000, channels), transB=1))


def style() -> onnx.ModelProto:
    """Johnson, Alahi and Fei-Fei (2016), with instance norms."""
    g = Graph(17)

    def mirrored(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        x = g.Pad(x, [0, 0, size // 2, size // 2] * 2, mode="reflect")
        return _conv(g, x, channels, filters, size, pads=[0] * 4, strides=[stride] * 2)

    def norm(x: str, channels: int) -> str:
        scale, bias = 1 + g.weights(channels, terms=100), g.weights(channels, terms=100)
        return g.InstanceNormalization(x, scale, bias)

    x = g.input(1, 3, 256, 256)
    for channels, filters, size, stride in (3, 32, 9, 1), (32, 64, 3, 2), (64, 128, 3, 2):
        x = g.Relu(norm(mirrored(x, channels, filters, size, stride), filters))
    for _ in range(5):
        y = g.Relu(norm(mirrored(x, 128, 128, 3), 128))
        x = g.Add(x, norm(mirrored(y, 128, 128, 3), 128))
    for channels in 128, 64:
        x = _doubled(g, x, channels, 3, pads=[1] * 4, output_padding=[1, 1])
        x = g.Relu(norm(x, channels // 2))
    return g.model(mirrored(x, 32, 3, 9))


def recogniser() -> onnx.ModelProto:
    """The CRNN of Shi, Bai and Yao (2017), for a line of text of any width."""
    g, channels = Graph(17), 1
    x = g.input(1, 1, 32, 100, declared=[1, 1, 32, "width"])
    for filters, across in (64, 2), (128, 2), (256, 0), (256, 1), (512, 0), (512, 1):
        x, channels = g.Relu(_conv(g, x, channels, filters, 3)), filters
        x = _halved(g, x, across) if across else x
    x = g.Relu(_conv(g, x, channels, channels, 2, pads=[0] * 4))
    x = g.Transpose(g.Squeeze(x, [2]), perm=[2, 0, 1])
    for outputs in 256, 37:
        weights = (g.weights(2, 1024, depth, terms=depth) for depth in (channels, 256))
        x = g.LSTM(x, *weights, g.weights(2, 2048), hidden_size=256, direction="bidirectional")
        x = g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])
        x, channels = g.MatMul(x, g.weights(512, outputs, terms=512)), outputs
    return g.model(g.LogSoftmax(x))


class Network(NamedTuple):
    make: Callable[[], onnx.ModelProto]
    dimension: str = ""
    sizes: tuple[int, ...] = ()  # to time at; the first and the last are the ends of its range


NETWORKS = {
    "vocoder": Network(vocoder, "frames", (1, 16, 128, 512)),
    "unet": Network(unet),
    "resnext50": Network(resnext50),
    "style": Network(style),
    "recogniser": Network(recogniser, "width", (16, 100, 320, 1024)),
}


def timings(name: str, file: Path, library: Path) -> dict[str, dict[str, list[float]]]:
    (signature,), network = read_metadata(library).functions, NETWORKS[name]
    ours, theirs, rounds = tvm_droplet.load(library), open_session(file, THREADS), {}
    for sizes in [{network.dimension: size} for size in network.sizes] or [{}]:
        inputs = draw_inputs(signature.at(sizes).inputs, {})
        calls = {OURS: partial(ours.run, inputs), ORT: partial(theirs.run, None, inputs)}
        rounds["".join(f", {x}={size}" for x, size in sizes.items())] = in_rounds(calls)
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--fresh", action="store_true", help="tune and time again")
    options = parser.parse_args()
    header("ms", OURS, ORT, "ratio")
    for name in options.models:
        network, file = NETWORKS[name], FOLDER / name / f"{name}.onnx"
        if options.fresh:
            forget(FOLDER, name)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            onnx.save(network.make(), file)
        shapes = [f"{network.dimension}={x[0]}..{x[-1]}" for x in [network.sizes] if x]
        run = Tuned(name, "droplet,minutes=1", shapes=tuple(shapes)).by_command("--time", "1m")
        ratios = []
        for label, secs in kept(run, "peer", partial(timings, name, file, run.library)).items():
            value, error = ratio(secs[OURS], secs[ORT])
            ratios.append(value)
            times = (f"{1e3 * np.median(secs[side]):.3g}" for side in (OURS, ORT))
            row(name + label, *times, f"{value:.2f} ± {value * error:.2f}")
        if len(ratios) > 1:
            row(f"{name}, all sizes", "", "", f"{gmean(ratios):.2f}")


if __name__ == "__main__":
    main()
