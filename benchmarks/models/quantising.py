"""Quantised files, as ONNX Runtime's tools write them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_droplet.targets.telemetry import switch_off_telemetry

switch_off_telemetry()
from onnxruntime import quantization  # noqa: E402 (it reads the switch as it loads)

_OPSET = 13  # the first with a scale for each channel
_SIDE, _BLOCK = 4096, 32


class _Images(quantization.CalibrationDataReader):
    def __init__(self, name: str) -> None:
        images = np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), "float32")
        self._feeds = ({name: image} for image in images)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def qdq(source: Path, path: Path) -> None:
    """Unsigned activations and signed weights, which ONNX Runtime is fastest at on x86."""
    model = onnx.load(source)
    if model.opset_import[0].version < _OPSET:
        model = onnx.version_converter.convert_version(model, _OPSET)
        model.ir_version = 8
    images = _Images(model.graph.input[0].name)
    onnx.save(model, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, images, per_channel=True, activation_type=unsigned)


def dynamic(source: Path, path: Path) -> None:
    quantization.quantize_dynamic(source, path)


def four_bit_matmul(accuracy_level: int) -> onnx.ModelProto:
    """At level 4, ONNX Runtime rounds the activations to bytes. 0 is the default."""
    rng, blocks = np.random.default_rng(0), _SIDE // _BLOCK
    weights = {
        "w": rng.integers(0, 256, (_SIDE, blocks, _BLOCK // 2), "uint8"),
        "s": rng.uniform(1e-3, 3e-3, _SIDE * blocks).astype("float32"),
    }
    sizes = {"K": _SIDE, "N": _SIDE, "bits": 4, "block_size": _BLOCK}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)
    node.attribute.append(helper.make_attribute("accuracy_level", accuracy_level))
    ends = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, _SIDE])] for x in "xy")
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "matmul", *ends, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def write(name: str, form: str, float_file: Callable[[str], Path], path: Path) -> None:
    if name == "matmul":
        onnx.save(four_bit_matmul({"4bit": 0, "4bit_level4": 4}[form]), path)
    else:
        {"qdq": qdq, "dynamic": dynamic}[form](float_file(name), path)
