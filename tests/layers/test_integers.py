"""Quantised layers: they run on bytes, and their sums are exact."""

import io
import platform
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tvm_droplet
from tvm_droplet.cpu import microkernels
from tvm_droplet.cpu.microkernels import PAIRS, SDOT, VNNI, Microkernel
from tvm_droplet.layers import context
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

RANDOM = np.random.default_rng(0)
ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SUMS = {"y": "int32"}


def drawn(dtype, *shape):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.fixture(params=[PAIRS, VNNI, SDOT], ids=["pairs", "vnni", "sdot"])
def any_dot(request, monkeypatch):
    """The layouts for instructions that this CPU may lack. Plain arithmetic then stands in."""
    monkeypatch.setattr(microkernels, "for_bytes", lambda *_: request.param)


@pytest.fixture
def compiled(target, tmp_path, caplog):
    def run(model):
        workload = read_workload(model, target)
        export(workload, None, TargetMachine(target), tmp_path / "model.so", {})
        assert "the model keeps" not in caplog.text
        return tvm_droplet.load(tmp_path / "model.so"), " ".join(t.name for t in workload.tasks)

    return run


def assert_exact(library, model, dtype, shape):
    limits = np.iinfo(dtype)
    for x in (drawn(dtype, *shape), *(np.full(shape, n, dtype) for n in (limits.min, limits.max))):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
        np.testing.assert_array_equal(library(x), expected, strict=True)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_a_matmul_is_exact_at_the_extremes(left, right, any_dot, make_model, compiled):
    weights, zeros = drawn(right, 70, 21), drawn(right, 21)
    weights[:, :2], zeros[:2] = np.iinfo(right).min, [0, np.iinfo(right).max]
    constants = {"w": weights, "z": drawn(left), "wz": zeros}
    nodes = [node("MatMulInteger", ["x", "w", "z", "wz"], ["y"])]
    model = make_model(nodes, {"x": ([2, 7, 70], left)}, constants, outputs=SUMS)
    library, tasks = compiled(model)
    assert "integer_matmul" in tasks
    assert_exact(library, model, left, (2, 7, 70))


@pytest.mark.parametrize(
    ("dtype", "filters", "settings", "kernel"),
    [
        ("uint8", (10, 6, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}, "integer_conv2d"),
        ("int8", (6, 1, 3, 3), {"pads": [1] * 4, "group": 6}, "integer_depthwise"),
    ],
)
def test_a_convolution_pads_with_its_zero_point(
    dtype, filters, settings, kernel, any_dot, make_model, compiled
):
    constants = {"w": drawn("int8", *filters), "z": drawn(dtype)}
    nodes = [node("ConvInteger", ["x", "w", "z"], ["y"], **settings)]
    model = make_model(nodes, {"x": ([1, 6, 9, 8], dtype)}, constants, outputs=SUMS)
    library, tasks = compiled(model)
    assert kernel in tasks
    assert_exact(library, model, dtype, (1, 6, 9, 8))


def test_winograds_convolution_is_exact_too(make_model, compiled, monkeypatch):
    monkeypatch.setattr(microkernels, "for_bytes", lambda *_: PAIRS)
    monkeypatch.setattr(context, "_MOST_INTEGER_GROWTH", 3)
    weights = drawn("int8", 48, 32, 3, 3)
    weights[0] = -128
    nodes = [node("ConvInteger", ["x", "w"], ["y"], pads=[1] * 4)]
    model = make_model(nodes, {"x": ([1, 32, 13, 11], "uint8")}, {"w": weights}, outputs=SUMS)
    library, tasks = compiled(model)
    assert "integer_winograd" in tasks
    assert_exact(library, model, "uint8", (1, 32, 13, 11))


def quantised(model, folder, **options):
    """As ONNX Runtime's tools write it; dynamically, unless a format is given."""
    path = folder / "quantised.onnx"
    model = onnx.load(io.BytesIO(model.SerializeToString()))
    if "quant_format" not in options:
        quantization.quantize_dynamic(model, path, **options)
        return path

    class Images(quantization.CalibrationDataReader):
        images = iter(RANDOM.standard_normal((2, 1, 3, 12, 12), "float32"))

        def get_next(self):
            return next(({"image": image} for image in self.images), None)

    quantization.quantize_static(model, path, Images(), **options)
    return path


@pytest.fixture(scope="module")
def network(make_model):
    nodes = [
        node("Conv", ["image", "w1", "bias"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "w2", "bias"], ["c"], pads=[1] * 4, group=16),
        node("Conv", ["c", "w3"], ["d"]),
        node("Add", ["d", "b"], ["e"]),
        node("GlobalAveragePool", ["e"], ["f"]),
        node("Flatten", ["f"], ["g"]),
        node("Gemm", ["g", "w4", "bias"], ["y"], transB=1),
    ]
    weights = {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (16, 16)}
    model = make_model(nodes, {"image": [1, 3, 12, 12]}, weights | {"bias": (16,)})
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(
    "options",
    [
        {"quant_format": QuantFormat.QDQ, "per_channel": True},
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
        {"weight_type": QuantType.QUInt8},
    ],
    ids=["qdq", "qlinear", "dynamic"],
)
def test_onnx_runtimes_files_run_on_bytes(options, network, compiled, tmp_path):
    """Compiling checks each layer to a step."""
    _, tasks = compiled(quantised(network, tmp_path, **options))
    assert all(f"integer_{kind}" in tasks for kind in ("conv2d", "depthwise", "matmul"))


def test_a_small_fault_in_one_layer_is_caught(network, target, tmp_path, monkeypatch, caplog):
    pack = Microkernel.pack

    def off_by_little(microkernel, weights, *layout):
        if weights.ndim == 4:
            weights = weights.copy()
            weights[..., 0] = weights[..., 0] * 0.9
        return pack(microkernel, weights, *layout)

    monkeypatch.setattr(Microkernel, "pack", off_by_little)
    workload = read_workload(quantised(network, tmp_path, quant_format=QuantFormat.QDQ), target)
    assert re.search("each quantised layer .* output 'b_", caplog.text)
    assert not any("integer" in task.name for task in workload.tasks)


def test_a_function_before_the_rounding(make_model, compile_and_compare, caplog):
    nodes = [
        node("QuantizeLinear", ["x", "step"], ["q"]),
        node("DequantizeLinear", ["q", "step"], ["d"]),
        node("Sigmoid", ["d"], ["a"]),
        node("QuantizeLinear", ["a", "step"], ["b"]),
        node("DequantizeLinear", ["b", "step"], ["y"]),
    ]
    compile_and_compare(make_model(nodes, {"x": [1, 16, 12, 12]}, {"step": np.float32(1 / 16)}))
    assert "the model keeps" not in caplog.text


@pytest.mark.parametrize(
    ("operator", "shape", "weights", "settings"),
    [
        ("MatMulInteger", [33], (33, 9), {}),
        ("MatMulInteger", [4, 33], (33,), {}),
        ("ConvInteger", [2, 6, 17], (10, 6, 3), {"pads": [1, 2], "strides": [2]}),
    ],
)
def test_vectors_and_lines(operator, shape, weights, settings, make_model, compiled):
    nodes = [node(operator, ["x", "w", "z"], ["y"], **settings)]
    constants = {"w": drawn("int8", *weights), "z": drawn("uint8")}
    model = make_model(nodes, {"x": (shape, "uint8")}, constants, outputs=SUMS)
    library, tasks = compiled(model)
    assert "integer_" in tasks
    assert_exact(library, model, "uint8", shape)


def test_a_table_and_ragged_weights_stay_small(make_model, compiled, tmp_path):
    nodes = [
        node("DequantizeLinear", ["table", "step"], ["a"]),
        node("Gather", ["a", "x"], ["b"]),
        node("DequantizeLinear", ["w", "steps"], ["c"]),
        node("MatMul", ["b", "c"], ["y"]),
    ]
    constants = {"table": drawn("int8", 500, 1022), "w": drawn("int8", 1022, 512)}
    constants |= {"step": np.float32(0.1), "steps": (512,)}
    model = make_model(nodes, {"x": ([3], "int64")}, constants)
    compiled(model)
    assert (tmp_path / "model.so").stat().st_size < 1.3 * model.ByteSize()


def test_tuning_keeps_it_right(network, tmp_path, warm_workers):
    path = quantised(network, tmp_path, quant_format=QuantFormat.QDQ)
    result = tvm_droplet.tune(path, trials=24, work_dir=tmp_path / "run", progress=False)
    result.export(tmp_path / "model.so")
    assert result.failed_trials == 0
    assert any(task.trials > 1 for task in result.tasks if "integer" in task.name)


@pytest.mark.parametrize(("bits", "zeros"), [(4, []), (4, ["z"]), (8, [])])
def test_weights_of_few_bits_stay_small(bits, zeros, make_model, compile_and_compare, tmp_path):
    sizes = {"K": 1000, "N": 1020, "bits": bits, "block_size": 32}
    nodes = [node("MatMulNBits", ["x", "w", "s", *zeros], ["y"], domain="com.microsoft", **sizes)]
    constants = {"w": drawn("uint8", 1020, 32, 4 * bits), "s": (1020 * 32,)}
    constants |= {name: drawn("uint8", 1020 * 16) for name in zeros}
    model = make_model(nodes, {"x": [3, 1000]}, constants)
    compile_and_compare(model)
    assert (tmp_path / "model.so").stat().st_size < 1.3 * model.ByteSize()


def test_blocks_of_signed_nibbles(make_model, compiled):
    nodes = [
        node("DequantizeLinear", ["w", "s"], ["f"], axis=0, block_size=16),
        node("MatMul", ["x", "f"], ["y"]),
    ]
    model = make_model(nodes, {"x": [5, 64]}, {"s": (4, 20)}, opset=21)
    steps = RANDOM.integers(-8, 8, 64 * 20)
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, (64, 20), steps))
    (library, tasks), x = compiled(model), RANDOM.standard_normal((5, 64), "float32")
    assert "unpacking_matmul" in tasks
    np.testing.assert_allclose(
        library(x), *ReferenceEvaluator(model).run(None, {"x": x}), atol=1e-3
    )


def test_four_bits_with_float16_scales_stay_packed(make_model, compiled):
    nodes = [
        node("DequantizeLinear", ["w", "s"], ["real"], axis=0, block_size=16),
        node("MatMul", ["x", "real"], ["y"]),
    ]
    scales, outputs = {"s": np.full((4, 20), 0.25, "float16")}, {"y": "float16"}
    model = make_model(nodes, {"x": ([1, 64], "float16")}, scales, outputs=outputs, opset=21)
    steps = np.arange(64 * 20) % 13 - 6
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, (64, 20), steps))
    library, tasks = compiled(model)
    assert "unpacking_matmul" in tasks
    assert (4 * library(np.ones((1, 64), "float16")) == steps.reshape(64, 20).sum(0)).all()


@pytest.fixture(scope="module")
def extreme(make_model):
    nodes = [node("MatMulInteger", ["x", "w"], ["y"])]
    weights = {"w": np.full((64, 32), -128, "int8")}
    return make_model(nodes, {"x": ([6, 64], "uint8")}, weights, outputs=SUMS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("cascadelake", "vpdpbusd.*zmm"),
        ("alderlake", "vpdpbusd.*ymm"),
        ("skylake-avx512", "vpmaddwd.*zmm"),
        ("haswell", "vpmaddwd.*ymm"),
    ],
)
def test_the_target_chooses_the_instruction(cpu, instruction, extreme, tmp_path):
    target = resolve_target(f"llvm -mcpu={cpu}", 2, remote=True)
    workload = read_workload(extreme, target)
    (library, *_), _ = deploy(workload, None, TargetMachine(target), tmp_path / "dist/net", [])
    listing = subprocess.check_output(["objdump", "-d", library], text=True)
    assert re.search(instruction, listing) and "vpmaddubsw" not in listing


@pytest.mark.skipif(not (shutil.which(ARM_CC) and shutil.which(QEMU)), reason="needs Arm's tools")
def test_sdot_under_emulation(extreme, tmp_path):
    target = resolve_target("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", 2, remote=True)
    workload, machine = read_workload(extreme, target), TargetMachine(target, cc=ARM_CC)
    (library, *_), _ = deploy(workload, None, machine, tmp_path / "net", [])
    assert "sdot" in subprocess.check_output([ARM_CC[:-3] + "objdump", "-d", library], text=True)
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "net.h"
        int main(void) {
          uint8_t x[6 * 64]; int32_t y[6 * 32];
          const void *inputs[] = {x}; void *outputs[] = {y};
          return !fread(x, sizeof x, 1, stdin) || net_run(net_create(1), inputs, outputs)
              || !fwrite(y, sizeof y, 1, stdout);
        }""")
    subprocess.run([ARM_CC, "main.c", library, "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    x = np.concatenate([drawn("uint8", 5, 64), np.full((1, 64), 255, "uint8")])
    command = [QEMU, "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a76", tmp_path / "a.out"]
    sums = np.frombuffer(subprocess.check_output(command, input=x.tobytes()), "int32")
    np.testing.assert_array_equal(sums, np.repeat(-128 * x.astype("int32").sum(axis=1), 32))
