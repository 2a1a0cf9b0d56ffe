"""The host's side of CUDA: on a GPU, or on the stand-in that `test_cuda_stand_in.py` provides."""

import numpy as np
import onnx.parser
import pytest
import tvm
from support import build, measure
from tvm import te

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.errors import cause
from tvm_droplet.runtime import cuda
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.contexts import make_context
from tvm_droplet.tuner.reading import read_workload

pytestmark = pytest.mark.gpu

SIZE = 2048


def kernel(element=lambda x, i: x[i] * 2):
    x = te.placeholder((SIZE,), name="the x")
    return te.create_prim_func([x, te.compute((SIZE,), lambda i: element(x, i), name="y")])


def on_threads(func, threads=64):
    schedule = tvm.s_tir.Schedule(func)
    (loop,) = schedule.get_loops(schedule.get_sblock("y"))
    outer, inner = schedule.split(loop, [None, threads])
    schedule.bind(outer, "blockIdx.x")
    schedule.bind(inner, "threadIdx.x")
    return schedule.mod


@pytest.fixture
def gpu():
    """This process now uses the device, so that none of its own forks could."""
    return resolve_target("cuda", None)


@pytest.fixture
def results_of(builder, gpu):
    (task,) = read_workload(kernel(), gpu).tasks
    with tvm_droplet.AdaptiveRunner() as runner:
        runner.begin_task(make_context(task, gpu, None, 1))
        yield lambda *mods: measure(builder, runner, gpu, mods)


def test_the_target_is_this_gpu_and_no_other(gpu, tmp_path):
    assert gpu.attrs["arch"] == cuda.local_arch() and gpu.attrs["max_threads_per_block"] == 1024
    with pytest.raises(InputError, match=f"this GPU is {cuda.local_arch()}"):
        tvm_droplet.tune("matmul", target="cuda -arch=sm_50", work_dir=tmp_path)


def test_each_bad_kernel_costs_one_trial(results_of):
    (wrong,) = results_of(on_threads(kernel(lambda x, i: x[i] * 3)))  # only winners are checked
    faulting, refused, sound = results_of(
        on_threads(kernel(lambda x, i: x[i + (1 << 30)])),
        on_threads(kernel(), threads=SIZE),
        on_threads(kernel()),
    )
    assert "wrong output" in wrong.error_msg
    assert "illegal memory access" in faulting.error_msg
    assert "CUDALaunch Error" in refused.error_msg or "build failed" in refused.error_msg
    assert sound.error_msg is None and 0 < float(sound.run_secs[0]) < 0.1


def test_a_failed_build_gives_the_compilers_words(builder, gpu):
    func = kernel(lambda x, i: tvm.tirx.call_pure_extern("float32", "no_such_function", x[i]))
    (result,) = build(builder, gpu, [on_threads(func)])
    assert "no_such_function" in cause(result.error_msg)


def test_an_exported_kernel_copies_in_and_out(warm_workers, tmp_path):
    result = tvm_droplet.tune(kernel(), target="cuda", work_dir=tmp_path, trials=0, progress=False)
    result.export(tmp_path / "k.so")
    library, x = tvm_droplet.load(tmp_path / "k.so"), np.arange(2 * SIZE, dtype="float32")
    even, odd = library(x[::2]), library(x[1::2])
    np.testing.assert_array_equal([even, odd], [2 * x[::2], 2 * x[1::2]])


def test_an_exported_model_keeps_its_weights_and_its_inputs_names(warm_workers, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[3, 2] "0", float[3, 2] "in/put:0") => (float[3, 2] y, float[3, 2] z)
        <float[2, 2] w = {1, 2, 3, 4}> {
            y = Sub("0", "in/put:0")
            z = MatMul(y, w)
        }""")
    result = tvm_droplet.tune(model, target="cuda", work_dir=tmp_path, trials=0, progress=False)
    result.export(tmp_path / "m.so")
    a, b = np.random.default_rng(0).random((2, 3, 2), "float32")
    y, z = tvm_droplet.load(tmp_path / "m.so").run({"in/put:0": b, "0": a})
    np.testing.assert_allclose([y, z], [a - b, (a - b) @ [[1, 2], [3, 4]]], atol=1e-5)
