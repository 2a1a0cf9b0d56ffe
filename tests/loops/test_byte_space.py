"""Our tensor intrinsics, as users of `tune_tir` get them."""

import importlib
import platform
import subprocess
import sys

import numpy as np
import pytest
import tvm
from support import run_kernel
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tvm_droplet import DropletSearch
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.loops.byte_space import byte_space
from tvm_droplet.targets.target import resolve_target


def dense(left="uint8", right="int8", depth=128, columns=8):
    a, b = te.placeholder((12, depth), left, "a"), te.placeholder((columns, depth), right, "b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (12, columns), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), k)
    )
    return tvm.IRModule({"main": te.create_prim_func([a, b, c])})


def space(mod, target):
    return byte_space(mod, Cpu.of(target))


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "int8"), ("uint8",) * 2])
def test_sums_are_exact(left, right, target):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (n, 128)).astype(t) for n, t in ((12, left), (8, right)))
    a[0], b[0] = np.iinfo(left).max, np.iinfo(right).min or 255
    sums = run_kernel(space(dense(left, right), target).mod, target, a, b)
    np.testing.assert_array_equal(sums, a.astype("int32") @ b.astype("int32").T)


@pytest.mark.parametrize(
    ("spec", "left", "instruction"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=cascadelake", "uint8", "vpdpbusd"),
        ("-mtriple=x86_64-linux-gnu -mcpu=cascadelake", "int8", "vpmaddwd"),
        ("-mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "int8", "sdot"),
    ],
)
def test_the_target_chooses_the_instruction(spec, left, instruction):
    target = resolve_target(f"llvm {spec}", 2, remote=True)
    built = tvm.tirx.build(space(dense(left), target).mod, target)
    assert instruction in built.inspect_source("asm")


def test_a_sum_that_fills_no_vector_has_no_such_space(target):
    assert space(dense(depth=7), target) is None


@pytest.mark.parametrize("cpu", ["skylake-avx512", "cascadelake"])
def test_tvms_unsound_intrinsics_stay_out_of_our_space(cpu):
    importlib.import_module("tvm.s_tir.tensor_intrin")
    target = resolve_target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}", 2, remote=True)

    def traces(name):
        context = ms.TuneContext(dense(columns=32), target=target, space_generator=name)
        return " ".join(str(schedule.trace) for schedule in context.clone().generate_design_space())

    assert "dot_16x4" in traces("post-order-apply")
    assert "dot_16x4" not in (ours := traces("droplet"))
    assert "SSRSRS" in ours


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere it needs signed bytes")
def test_tune_tir_tries_them_and_a_new_process_reads_the_records(target, tmp_path, warm_workers):
    parts = {"space": "droplet", "builder": "warm", "runner": "adaptive", "cost_model": "none"}
    strategy = DropletSearch(explore_trials=24)
    ms.tune_tir(dense(), target, str(tmp_path), 24, strategy=strategy, seed=1, **parts)
    assert "droplet_uint8_int8_as_" in (tmp_path / "database_tuning_record.json").read_text()
    subprocess.run([sys.executable, "-m", "tvm_droplet", "report", tmp_path], check=True)
