"""Every kind of step in a deployed graph, and the parts of its runtime."""

import ctypes
import os
import subprocess

import numpy as np
import pytest
import tvm
from model_fixtures import branch
from onnx.helper import make_node as node
from support import SMALL_MATMUL, gather, update
from tvm import relax
from tvm_ffi import libinfo

from tvm_droplet import InputError, load
from tvm_droplet.program.linking import RUNTIME
from tvm_droplet.runtime.host import host_features
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.zoo.kernels import make_kernel


@pytest.fixture
def deployed(target, tmp_path, assert_agrees):
    def make(source):
        workload = read_workload(source, target)
        library = load(deploy(workload, None, TargetMachine(target), tmp_path / "net")[0][0])
        if hasattr(source, "graph"):
            assert_agrees(library, source, workload)
        return library

    return make


def test_a_recurrent_layer_is_compiled_once(deployed, make_model, tmp_path):
    nodes = [node("GRU", ["x", "w", "r"], ["y", "h"], hidden_size=4)]
    weights, outputs = {"w": (1, 12, 3), "r": (1, 12, 4)}, {"y": "float32", "h": "float32"}
    weights["r"] = np.linspace(-0.2, 0.2, 48, dtype="float32").reshape(1, 12, 4)
    deployed(make_model(nodes, {"x": [1000, 2, 3]}, weights, outputs=outputs))
    assert (tmp_path / "libnet.so").stat().st_size < 300_000


def test_a_branch(deployed, make_model):
    sides = {"then_branch": branch(node("Neg", ["x"], ["a"]))}
    sides["else_branch"] = branch(node("Identity", ["x"], ["b"]))
    library = deployed(
        make_model([node("If", ["c"], ["y"], **sides)], {"c": ([], "bool"), "x": [1]})
    )
    assert [library(np.bool_(c), np.float32([3]))[0] for c in (True, False)] == [-3, 3]


def test_outputs_that_no_kernel_writes(deployed, make_model):
    nodes = [node("Exp", ["x"], ["y"]), node("Concat", ["none", "x"], ["joined"], axis=0)]
    copies = {"same": "x", "twice": "y", "constant": "w", "empty": "none"}
    nodes += [node("Identity", [source], [name]) for name, source in copies.items()]
    outputs = dict.fromkeys(["y", "joined", *copies], "float32")
    deployed(make_model(nodes, {"x": [5], "none": [0]}, {"w": (3,)}, outputs=outputs))


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1), ("int64", 0), ("float16", 0)])
def test_top_k(dtype, largest, deployed, make_model):
    top = node("TopK", ["x", "k"], ["y", "at"], axis=1, largest=largest)
    inputs, outputs = {"x": ([2, 9, 3], dtype)}, {"y": dtype, "at": "int64"}
    library = deployed(make_model([top], inputs, {"k": [4]}, outputs=outputs))
    x = np.random.default_rng(0).integers(-3, 3, (2, 9, 3)).astype(dtype)
    order = np.argsort(-x if largest else x, 1, kind="stable")[:, :4]
    np.testing.assert_array_equal(library(x), [np.take_along_axis(x, order, 1), order])


def test_sorting(deployed):
    x, builder = relax.Var("x", relax.TensorType((7,), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output([relax.op.sort(x), relax.op.argsort(x, descending=True)])
    values, places = deployed(builder.get())(np.float32([2, -0.0, -np.inf, 0, 5, -1, 2]))
    assert values.tolist() == [-np.inf, -1, 0, 0, 2, 2, 5]
    assert places.tolist() == [4, 0, 6, 1, 3, 5, 2]


def test_a_bad_index_is_an_error_and_the_next_call_works(deployed):
    library, table = deployed(gather()), np.arange(128, dtype="float32").reshape(16, 8)
    with pytest.raises(InputError, match="an index is outside its table"):
        library(table, np.int32([0, 1, 2, 1 << 30]))
    np.testing.assert_array_equal(library(table, np.int32([3, 1, 2, 15])), table[[3, 1, 2, 15]])


def test_a_kernel_that_updates_in_place(deployed):
    library, y, x = deployed(update), np.float32([1, 2, 3, 4]), np.full(4, 10, "float32")
    assert library(y, x).tolist() == [12, 14, 16, 18] and y.tolist() == [1, 2, 3, 4]
    library.run({"y": y, "x": x}, out={"y": y})
    assert y.tolist() == [12, 14, 16, 18]


def test_several_kernels_are_refused(deployed):
    with pytest.raises(InputError, match="holds one model or kernel"):
        deployed(tvm.IRModule({"a": make_kernel(SMALL_MATMUL), "b": gather()}))


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The runtime's view of it, with the working directory for the control groups."""
    path = tmp_path_factory.mktemp("runtime") / "machine.so"
    flags = ["-D_GNU_SOURCE", '-DCGROUPS="."', *(f"-I{p}" for p in libinfo.include_paths())]
    sources = [RUNTIME / "cores.c", RUNTIME / "cpu.c"]
    subprocess.run(["cc", "-shared", "-fPIC", *flags, *sources, "-o", path], check=True)
    return ctypes.CDLL(path)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "5000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 9999),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 9999),
    ],
)
def test_a_containers_limit(files, limit, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cores() == min(limit, len(os.sched_getaffinity(0)))


def test_the_runtime_and_llvm_agree_on_this_cpu(machine):
    machine.missing_feature.restype, known = ctypes.c_char_p, (RUNTIME / "cpu.c").read_text()
    features = {name: has for name, has in host_features().items() if f'"{name}"' in known}
    lists = {name: (ctypes.c_char_p * 2)(name.encode()) for name in features}
    assert len(features) > 10
    assert {name: not machine.missing_feature(names) for name, names in lists.items()} == features
