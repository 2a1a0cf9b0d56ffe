"""Which microkernel a layer gets, and what a CPU says of itself."""

import numpy as np
import pytest
import tvm
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx.helper import np_dtype_to_tensor_dtype

from tvm_droplet.compiler.lowering import check
from tvm_droplet.compiler.variants import with_choices
from tvm_droplet.cpu.cpu import Caches, Cpu, read_caches
from tvm_droplet.cpu.microkernels import for_bytes, for_floats
from tvm_droplet.graph.choices import Decision
from tvm_droplet.graph.relax_graph import constant_bytes
from tvm_droplet.layers.knob import Knob, RankedKnob
from tvm_droplet.tuner.reading import read_workload

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("name", "triple", "of_bytes", "of_halves"),
    [
        ("nehalem", X86, "pairs", "float32"),
        ("haswell", X86, "pairs", "half weights"),
        ("cascadelake", X86, "vnni", "half weights"),
        ("cortex-a72", ARM, "pairs", "half weights"),
        ("cortex-a76", ARM, "sdot", "half weights"),
    ],
)
def test_each_cpu_gets_its_own(name, triple, of_bytes, of_halves):
    cpu = Cpu.of(tvm.target.Target({"kind": "llvm", "mcpu": name, "mtriple": triple}))
    assert for_bytes(cpu).name == of_bytes and for_floats(cpu)[0].name == of_halves


@pytest.mark.parametrize("ends", ["float16", "float32"])
def test_a_float16_files_weights_stay_as_they_are(ends, make_model, target, compile_and_compare):
    """Converters may leave a model's inputs and outputs in float32."""
    nodes = [
        node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        node("Conv", ["half", "u"], ["a"], strides=[2, 2]),
        node("Conv", ["a", "v"], ["b"], group=2),
        node("Transpose", ["b"], ["c"], perm=[0, 2, 3, 1]),
        node("MatMul", ["c", "w"], ["d"]),
        node("Cast", ["d"], ["y"], to=np_dtype_to_tensor_dtype(np.dtype(ends))),
    ]
    rng, shapes = np.random.default_rng(0), {"u": (32, 8, 3, 3), "v": (64, 16, 1, 1), "w": (64, 48)}
    weights = {name: rng.normal(0, 0.1, shape).astype("float16") for name, shape in shapes.items()}
    model = make_model(nodes, {"x": ([1, 8, 9, 9], ends)}, weights, outputs={"y": ends})
    lowered, size = read_workload(model, target).model, sum(w.nbytes for w in weights.values())
    assert constant_bytes(lowered.mod) == size
    compile_and_compare(model)
    sites = (key for key in lowered.sites if key.decision is Decision.MICROKERNEL)
    widened = with_choices(lowered, dict.fromkeys(sites, "float32"))
    assert constant_bytes(widened.mod) == 2 * size
    check(widened, None, target)


def test_a_float32_files_weights_are_narrowed_only_by_timing_and_without_loss(make_model, target):
    def sites(weights):
        model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 16]}, {"w": weights})
        return [site.options for site in read_workload(model, target).model.sites.values()]

    weights = np.random.default_rng(0).normal(size=(16, 32)).astype("float16").astype("float32")
    assert sites(weights) == [["float32", "half weights"]]
    weights[-1, -1] = 1e-9
    assert sites(weights) == []


def test_caches_are_read_and_a_hidden_level_has_its_default(tmp_path):
    for number, texts in enumerate([("1", "Data", "48K"), ("1", "Instruction", "64K")]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), texts, strict=True):
            (folder / name).write_text(text + "\n")
    assert read_caches(tmp_path) == Caches(first=48 << 10)


def test_a_knob_knows_its_neighbours():
    assert Knob("unroll", [1, 2, 4, 8], 2).neighbours(2, stride=1) == [4, 1]
    assert Knob("unroll", [1, 2, 4, 8], 2).neighbours(3, stride=2) == [8, 1]
    tiles = RankedKnob("tile", [(n, 1) for n in range(8, 0, -1)], (8, 1))
    assert tiles.neighbours((7, 1), stride=1) == [(8, 1), (6, 1), (5, 1)]
