"""CUDA: real design spaces with a made-up clock, nvcc, and a device if there is one."""

import math
import os
import shutil
from collections import Counter

import numpy as np
import onnx.parser
import pytest
import tvm
from support import drive, made_up_secs, matmul, measure, run_command
from tvm import te
from tvm.s_tir import meta_schedule as ms
from tvm.support import nvcc

import tvm_droplet
from benchmarks.common.local_fleet import LocalFleet
from tvm_droplet import DropletSearch, InputError
from tvm_droplet.compiler.build import apply_schedules, compile_module
from tvm_droplet.measure.process.workers import Worker
from tvm_droplet.runtime import cuda
from tvm_droplet.search.named_sketch import tiles_of
from tvm_droplet.search.space import Point, Space
from tvm_droplet.targets.target import pass_context, resolve_target
from tvm_droplet.tuner.contexts import make_context
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.trial_log import read_trials

SM_80 = resolve_target("cuda -arch=sm_80", None, remote=True)
KERNELS = {
    "matmul": lambda: "matmul:m=512,k=256,n=768",
    "conv2d": lambda: "conv2d_relu:channels=32,size=28,filters=64",
    "softmax": lambda: "softmax:rows=256,columns=512",
    "tensor cores": lambda: matmul(256, 256, 256, "float16", out="float32"),
}
without_gpu = pytest.mark.skipif(not cuda.obstacle(), reason="this machine has a GPU")


def context_of(workload, strategy=None):
    (task,) = read_workload(workload, SM_80).tasks
    return make_context(task, SM_80, strategy, 1)


@pytest.fixture(scope="module", params=KERNELS)
def searched(request):
    strategy, proposals = DropletSearch(explore_trials=8, descent_trials=16), []
    strategy.hooks.on_batch = lambda batch: proposals.extend(batch.proposals)
    context = context_of(KERNELS[request.param](), strategy)
    with pass_context(SM_80):
        drive(context, 24)
    return request.param, context, proposals


def test_the_descent_proposes_only_what_the_device_can_run(searched):
    name, context, proposals = searched
    (verify,) = [p for p in context.space_generator.postprocs if "VerifyGPU" in type(p).__name__]
    with pass_context(SM_80):
        assert all(verify.apply(proposal.candidate.sch) for proposal in proposals)
    moves = " ".join(proposal.move for proposal in proposals)
    assert ("threads" if name == "softmax" else "tile of") in moves
    if name != "softmax":
        secs = [made_up_secs(proposal.candidate)[0] for proposal in proposals]
        assert min(secs[8:]) < min(secs[:8])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_a_start_and_a_step(searched):
    _, _, proposals = searched
    for proposal in (proposals[0], proposals[-1]):
        with pass_context(SM_80):
            (device_module,) = tvm.tirx.build(proposal.candidate.sch.mod, SM_80).imports
            cubin = nvcc.compile_cuda(device_module.inspect_source(), "cubin", compiler="nvcc")
        assert cubin.startswith(b"\x7fELF")


def space_of(name):
    context = context_of(KERNELS[name]())
    return Space(context, context.generate_design_space())


def test_a_tensor_core_schedule_has_valid_neighbours_on_tensor_cores():
    space = space_of("tensor cores")
    draws = (space.replay(Point(0, (None,) * len(space.subspace(0).axes)), s) for s in range(1, 99))
    centre, _ = next(filter(None, draws))
    steps = filter(None, (space.replay(point, 1) for point in space.neighbours(centre, 1)))
    point, schedule = next(steps)
    assert "tile of" in space.describe(centre, point)
    assert "mma" in schedule.mod.script()


def test_importing_the_intrinsics_is_no_part_of_a_builds_time(monkeypatch):
    from tvm.s_tir.tensor_intrin.cuda import get_mma_store_intrin

    calls, submit = [], Worker.submit

    def noting(worker, method, *arguments, **limits):
        calls.append((method, limits["timeout"]))
        submit(worker, method, *arguments, **limits)

    monkeypatch.setattr(Worker, "submit", noting)
    mod = tvm.IRModule({"main": get_mma_store_intrin("float32", 8, "global", True)[1]})
    with tvm_droplet.WarmBuilder(timeout_sec=1) as builder:
        builder.build([ms.builder.BuilderInput(mod, SM_80)])
    assert [method for method, _ in calls] == ["import_intrinsics", "build"] and calls[0][1] > 60


@pytest.mark.parametrize("name", ["matmul", "conv2d"])
def test_starts_fit_warps_and_shared_memory(name):
    space, rng, tally = space_of(name), np.random.default_rng(0), Counter()
    for _ in range(20):
        replayed = space.replay(Point(0, space.subspace(0).fitted(rng)), 1)
        tally["valid"] += replayed is not None
        tiles = tiles_of(replayed[1].trace) if replayed else ()
        threads = math.prod(tile[2] for tile in tiles if len(tile) == 5)
        tally["full warps"] += threads / (32 * math.ceil(threads / 32)) > 0.85
    assert tally["valid"] >= 18 and tally["full warps"] >= 17


def test_moves_cover_fetches_and_never_pass_the_limit_on_threads():
    space = space_of("matmul")
    subspace = space.subspace(0)
    tiles = (4, 1, 32, 1, 4), (6, 1, 32, 1, 4), (32, 8, 1)
    centre = Point(0, (*tiles, *subspace.example[3:]))
    neighbours = list(space.neighbours(centre, 1))
    assert max(point.values[0][2] * point.values[1][2] for point in neighbours) == 1024
    assert any("cooperative fetch" in space.describe(centre, point) for point in neighbours)


@pytest.mark.parametrize(
    "body",
    [
        "y = CumSum<exclusive = 1, reverse = 1>(x, one)",
        "y, i = TopK(x, three)",
        "v, i = TopK<largest = 0, axis = 0>(x, three)  y = Cast<to = 1>(i)",
        "v, i = TopK(x, three)  y = ScatterElements<axis = 1>(x, i, v)",
    ],
)
def test_scans_sorts_and_scatters_run_on_the_device(body):
    """Reading the model compares these kernels with ONNX Runtime, on the GPU or else the CPU."""
    source = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[4, 50] x) => (float[a, b] y) <int64 one = {{1}}, int64[1] three = {{3}}>
        {{ {body} }}""")
    mod, untuned = apply_schedules(read_workload(source, SM_80).model.mod, None, SM_80)
    scripts = [mod[name].script() for name in untuned]
    assert scripts and all("threadIdx.x" in s and "call_packed" not in s for s in scripts)
    (device_module,) = compile_module(mod, SM_80).imports[0].imports
    if shutil.which("nvcc"):
        with pass_context(SM_80):
            assert nvcc.compile_cuda(device_module.inspect_source(), "cubin", compiler="nvcc")


@pytest.mark.parametrize(("works", "mode"), [(True, None), (False, "nvcc")])
def test_nvrtc_is_chosen_only_if_it_compiles(works, mode, monkeypatch):
    def compile_cuda(*_, **__):
        if not works:
            raise RuntimeError("cannot open source file cuda/std/cstdint")

    monkeypatch.setattr(os, "environ", {"PATH": ""})
    monkeypatch.setattr(tvm.runtime, "enabled", lambda _: True)
    monkeypatch.setattr(nvcc, "compile_cuda", compile_cuda)
    monkeypatch.setattr(cuda, "_nvrtc_fault", cuda._nvrtc_fault.__wrapped__)
    if not works:
        with pytest.raises(InputError, match=r"install nvcc, or mend NVRTC .*cstdint"):
            cuda.choose_compiler()
        monkeypatch.setattr(shutil, "which", lambda _: "nvcc")
    cuda.choose_compiler()
    assert os.environ.get("TVM_CUDA_COMPILE_MODE") == mode


def test_untuned_tasks_get_threads():
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 4, 8, 8] x, float[4, 4, 3, 3] w) => (float y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            b = Softmax(a)
            y = ReduceMax<keepdims = 0>(b)
        }""")
    mod, untuned = apply_schedules(read_workload(source, SM_80).model.mod, None, SM_80)
    assert len(untuned) >= 3 and all("threadIdx.x" in mod[name].script() for name in untuned)
    assert compile_module(mod, SM_80) is not None  # it refuses any access outside a thread


@pytest.mark.parametrize(
    ("arch", "device", "runs"),
    [
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("sm_90a", "sm_90", True),
        ("sm_100a", "sm_103", False),
    ],
)
def test_which_devices_run_an_architecture(arch, device, runs):
    assert cuda.runs_on(arch, device) == runs


@without_gpu
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_80", "nvidia/nvidia-a100"])
def test_without_a_gpu_it_says_so(target, tmp_path):
    with pytest.raises(InputError, match=r"no CUDA (runtime|device)"):
        tvm_droplet.tune("matmul", target=target, work_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_a_kernel_is_tuned_exported_and_resumed(tmp_path):
    options = {"target": "cuda", "work_dir": tmp_path, "progress": False}
    tvm_droplet.tune(KERNELS["matmul"](), trials=32, **options)
    tvm_droplet.tune(KERNELS["matmul"](), trials=8, **options).export(tmp_path / "k.so")
    assert [trial.error for _, trial in read_trials(tmp_path)].count(None) >= 38
    rng = np.random.default_rng(0)
    a, b = rng.random((512, 256), "float32"), rng.random((256, 768), "float32")
    np.testing.assert_allclose(tvm_droplet.load(tmp_path / "k.so")(a, b), a @ b, rtol=1e-4)


@pytest.mark.gpu
def test_tensor_core_kernels_pass_their_check(tmp_path):
    tvm_droplet.tune(KERNELS["tensor cores"](), target="cuda", work_dir=tmp_path, trials=32)
    records = ms.database.JSONDatabase(work_dir=str(tmp_path)).get_all_tuning_records()
    assert any("tensorize" in str(r.trace) and float(r.run_secs[0]) < 1 for r in records)


@pytest.mark.gpu
def test_a_model_that_is_tuned_in_part_is_exported(tmp_path):
    arguments = "tune", "squeezenet", "--target", "cuda", "--trials", 8, "-o", "m.so"
    done = run_command(*arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "left untuned" in done.stderr and "verified library" in done.stdout


@pytest.mark.gpu
def test_a_kernel_that_faults_the_gpu_costs_one_trial(builder):
    def shifted(offset):
        x = te.placeholder((64,), name="x")
        func = te.create_prim_func([x, te.compute((64,), lambda i: x[i + offset], name="y")])
        schedule = tvm.s_tir.Schedule(func)
        schedule.bind(schedule.get_loops(schedule.get_sblock("y"))[0], "threadIdx.x")
        return func, schedule.mod

    target = resolve_target("cuda", None)
    (task,) = read_workload(shifted(0)[0], target).tasks
    with tvm_droplet.AdaptiveRunner() as runner:
        runner.begin_task(make_context(task, target, None, 1))
        results = measure(builder, runner, target, [shifted(1 << 30)[1], shifted(0)[1]])
    assert "run failed" in results[0].error_msg and results[1].error_msg is None


@pytest.mark.gpu
def test_a_gpu_behind_an_rpc_server(tmp_path):
    with LocalFleet() as fleet:
        fleet.add_servers("gpu", 1)
        fleet.wait_for("gpu", 1)
        options = {"target": f"cuda -arch={cuda.local_arch()}", "rpc": fleet.address("gpu")}
        result = tvm_droplet.tune(KERNELS["conv2d"](), work_dir=tmp_path, trials=16, **options)
        result.export(tmp_path / "k.so")
    assert [trial.error for _, trial in read_trials(tmp_path)].count(None) >= 14
