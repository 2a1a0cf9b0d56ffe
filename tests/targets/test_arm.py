"""Kernels for aarch64, cross-compiled and run under qemu-user. Nothing here is timed."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi.libinfo
from support import SMALL_MATMUL, drive

import tvm_droplet
from tvm_droplet import DropletSearch, InputError, WarmBuilder
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.contexts import make_context
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.verify.unscheduled import UnscheduledKernel

CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
NEON = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -num-cores=4"
SVE = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1 -vector-width=256 -num-cores=4"

pytestmark = pytest.mark.skipif(
    platform.machine() == "aarch64" or not (shutil.which(CC) and shutil.which(QEMU)),
    reason=f"needs {CC} and {QEMU} on a machine that is not Arm",
)


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    headers = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    source = Path(__file__).parents[1] / "fixtures" / "call_kernel.c"
    options = [*(f"-I{path}" for path in headers), "-Wl,--no-as-needed", "-lm"]
    subprocess.run([CC, source, *options, "-o", folder / "call"], check=True)

    def run(library, arrays, cpu):
        for position, array in enumerate(arrays):
            array.tofile(folder / str(position))
        tensors = [f"{i}:{'x'.join(map(str, a.shape))}" for i, a in enumerate(arrays)]
        command = [QEMU, "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, "./call", library, *tensors]
        subprocess.run(command, cwd=folder, check=True, timeout=60)
        return [np.fromfile(folder / str(i), "float32") for i in range(len(arrays))]

    return run


@pytest.mark.parametrize(
    ("spec", "cpu", "instruction", "kernel"),
    [
        (NEON, "cortex-a76", "fmla\tv", "matmul:m=24,k=32,n=56"),
        (NEON, "cortex-a76", "fmla\tv", "conv2d_relu:channels=8,size=12,filters=16"),
        (SVE, "max,sve256=on", "fmla\tz", "matmul:m=24,k=32,n=56"),
    ],
)
def test_the_descents_kernels_compute_the_same(
    spec, cpu, instruction, kernel, emulate, warm_workers
):
    target = resolve_target(spec, None, remote=True)
    (task,) = read_workload(kernel, target).tasks
    context = make_context(task, target, DropletSearch(explore_trials=4, descent_trials=4), 1)
    starts, steps = drive(context, 8, batch=4)
    reference, code = UnscheduledKernel(task.mod).reference({}), ""
    with WarmBuilder(cc=CC) as builder:
        jobs = [
            tvm.s_tir.meta_schedule.builder.BuilderInput(c.sch.mod, target) for c in starts + steps
        ]
        for built in builder.build(jobs):
            assert built.error_msg is None
            arrays = emulate(built.artifact_path, list(reference.inputs.values()), cpu)
            assert reference.mismatch([arrays[-1].reshape(reference.outputs[0].shape)]) is None
            listing = [CC.replace("gcc", "objdump"), "-d", built.artifact_path]
            code += subprocess.check_output(listing, text=True)
    assert instruction in code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cc": CC}, "cannot run kernels for .* without --rpc: this machine is"),
        ({"rpc": ("127.0.0.1", 1, "pi")}, "code for aarch64 needs a cross-compiler"),
        ({"rpc": ("127.0.0.1", 1, "pi"), "cc": "cc"}, "cc makes code for .* target is aarch64"),
        ({"rpc": ("127.0.0.1", 1, "pi"), "cc": "arm-gcc"}, "'arm-gcc' was not found"),
        ({"target": None, "cc": CC}, "makes code for aarch64, and the target is"),
    ],
)
def test_what_cannot_be_built_or_run_is_refused_before_tuning(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tvm_droplet.tune(SMALL_MATMUL, work_dir=tmp_path / "run", **{"target": NEON, **options})
    assert not (tmp_path / "run").exists()
