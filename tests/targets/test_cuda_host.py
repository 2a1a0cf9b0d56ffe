"""The host's side of CUDA: on a GPU, or on the stand-in that `test_cuda_stand_in.py` provides."""

import contextlib

import in_place_kernels
import numpy as np
import onnx.parser
import pytest
import tvm
from support import build, drive, measure
from tvm import te

import tvm_droplet
from tvm_droplet import InputError
from tvm_droplet.compiler.build import compile_module
from tvm_droplet.errors import cause
from tvm_droplet.runtime import cuda
from tvm_droplet.targets.target import pass_context, resolve_target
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


def exported(source, folder, **options):
    options |= {"target": "cuda", "work_dir": folder, "trials": 0, "progress": False}
    tvm_droplet.tune(source, **options).export(folder / "guarded.so")
    return tvm_droplet.load(folder / "guarded.so")


def test_a_kernel_raises_for_a_bad_index_or_divisor_and_stays_usable(warm_workers, tmp_path):
    table, at = te.placeholder((10, 4), name="table"), te.placeholder((SIZE,), "int32", "at")
    k = te.reduce_axis((0, 4), "k")
    sums = te.compute((SIZE,), lambda i: te.sum(table[100 // at[i], k], k), "sums")  # in scratch
    func = te.create_prim_func([table, at, te.compute((SIZE,), lambda i: sums[SIZE - 1 - i])])
    values, divisors = np.arange(40, dtype="float32").reshape(10, 4), np.full(SIZE, 50, "int32")
    library = exported(func, tmp_path, inputs={"at": divisors * 0 + 101})
    assert (library(values, divisors) == values[2].sum()).all()

    def memory_taken_by(divisor, fault):
        before = tvm.cuda().available_global_memory
        with pytest.raises(InputError, match=fault) if fault else contextlib.nullcontext():
            library(values, np.r_[divisors[1:], np.int32(divisor)])
        return before - tvm.cuda().available_global_memory

    usual = memory_taken_by(50, None)
    for divisor, fault in (0, "divided by 0"), (1, "outside its table"), (-1, "outside its table"):
        assert memory_taken_by(divisor, fault) <= usual
    assert (library(values, divisors) == values[2].sum()).all()


def test_a_model_raises_for_a_bad_index_or_divisor_and_stays_usable(warm_workers, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[4] x, int64[2] a, int64[2] b) => (float[2] y, float[4] z) {
            at = Div(a, b)
            y = Gather(x, at)
            further = Mul(at, b)
            z = ScatterElements(x, further, y)
        }""")
    x, a, b = np.float32([5, 6, 7, 8]), np.int64([2, 3]), np.int64([2, 1])
    library = exported(model, tmp_path, inputs={"x": x, "a": a, "b": b})
    for bad_a, bad_b, fault in [
        (a, b * 0, "divided by 0"),
        (a * 9, b, "outside its table"),
        (a * 9, b * 9, "outside its table"),  # only the scatter's
    ]:
        with pytest.raises(InputError, match=fault):
            library(x, bad_a, bad_b)
        assert [out.tolist() for out in library(x, a, b)] == [[6, 8], [5, 6, 6, 8]]


def test_a_kernel_without_guards_does_not_wait_for_the_device(gpu):
    def host_code(element):
        return compile_module(on_threads(kernel(element)), gpu).inspect_source()

    assert "CopyToBytes" in host_code(lambda x, i: x[x[i].astype("int32")])
    assert "CopyToBytes" not in host_code(lambda x, i: x[SIZE - 1 - i])


def test_a_sum_that_starts_from_its_output_is_tuned_and_keeps_it(gpu):
    (task,) = read_workload(in_place_kernels.scaled_sum, gpu).tasks
    a = np.random.default_rng(0).integers(-9, 10, in_place_kernels.SQUARE).astype("float32")
    with pass_context(gpu):
        (batch,) = drive(make_context(task, gpu, tvm_droplet.DropletSearch(), 1), 2)
    for candidate in batch:
        tensors = [tvm.runtime.tensor(a, tvm.cuda()) for _ in range(3)]
        compile_module(candidate.sch.mod, gpu)(*tensors)
        np.testing.assert_array_equal(tensors[-1].numpy(), 3 * a + a @ a)
