"""Weights of 4 and 8 bits: with activations in bytes, and as a table."""

import platform
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from decoder_fixtures import Builder

import tvm_droplet
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.cpu.microkernels.levels import BY_BITS
from tvm_droplet.layers.byte_unpacking import ByteUnpacking
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import resolve_target, runs_here
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.reading import read_workload

ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
DEPTH, COLUMNS = 192, 53
CONTRIB = {"domain": "com.microsoft"}


def product(rows, bits=4, block=32, has_zeros=False):
    """The model, its weights as floats, and inputs whose runs take bytes without any rounding."""
    g, blocks = Builder(), DEPTH // block
    levels = g.rng.integers(2**bits, size=(COLUMNS, DEPTH), dtype="uint8")
    levels[0] = 2**bits - 1
    scales = g.rng.standard_normal((COLUMNS, blocks), "float32")
    zeros = (
        g.rng.integers(2**bits, size=scales.shape)
        if has_zeros
        else np.full(scales.shape, 2 ** (bits - 1))
    )
    packed = levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4
    sizes = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": block, "accuracy_level": 4}
    stored = [packed.reshape(COLUMNS, blocks, -1), scales]
    if has_zeros:
        stored.append(np.uint8(zeros if bits == 8 else zeros[:, ::2] | zeros[:, 1::2] << 4))
    g.MatMulNBits("x", *stored, out=["y"], **sizes, **CONTRIB)
    x = g.rng.integers(-127, 128, (9, DEPTH))
    x[:, ::16], x[0], x[1] = 127, 127, -127
    x = x * 2.0 ** g.rng.integers(-3, 3, (9, blocks)).repeat(block, 1)
    weights = (levels - zeros.repeat(block, 1)) * scales.repeat(block, 1)
    return g.model({"x": [rows, DEPTH]}, ["y"]), weights.T, x.astype("float32")


def assert_exact(ours, x, weights):
    np.testing.assert_allclose(ours, x @ weights, atol=1e-6 * (abs(x) @ abs(weights)).max())


@pytest.mark.parametrize(
    "options",
    [{}, {"block": 16, "has_zeros": True}, {"block": 64}, {"bits": 8, "has_zeros": True}],
    ids=str,
)
def test_activations_are_rounded_as_the_file_asks(options, compile_library, target):
    if not BY_BITS[options.get("bits", 4)].runs_on(Cpu.of(target)):
        pytest.skip("this CPU has no instruction for it")
    model, weights, x = product("rows", **options)
    library = compile_library(model, shapes={"rows": "1..9"})
    for rows in 1, 2, 9:
        assert_exact(library(x[:rows]), x[:rows], weights)
    # Less than half a step is lost in the rounding, and would show in floats.
    nudged = np.where(np.arange(DEPTH) % 16 == 1, x - 0.05 * np.sign(x), x).astype("float32")
    assert_exact(library(nudged), x, weights)
    x[3, 5] = np.nan
    assert (np.isnan(library(x)).all(axis=1) == (np.arange(9) == 3)).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("cascadelake", "vpdpbusd.*zmm"),
        ("skylake-avx512", "vpmaddubsw.*zmm"),
        ("haswell", "vpmaddubsw.*ymm"),
        ("nehalem", "pmaddubsw"),
    ],
)
def test_each_instruction_gives_the_same(cpu, instruction, tmp_path):
    target, (model, weights, x) = resolve_target(f"llvm -mcpu={cpu}", 2, remote=True), product(9)
    (library, *_), _ = deploy(
        read_workload(model, target), None, TargetMachine(target), tmp_path / "net", []
    )
    assert re.search(instruction, subprocess.check_output(["objdump", "-d", library], text=True))
    if runs_here(target):
        assert_exact(tvm_droplet.load(library)(x), x, weights)


@pytest.mark.skipif(not (shutil.which(ARM_CC) and shutil.which(QEMU)), reason="needs Arm's tools")
def test_sdot_under_emulation(tmp_path):
    target = resolve_target("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", 2, remote=True)
    (model, weights, x), machine = product(9), TargetMachine(target, cc=ARM_CC)
    (library, *_), _ = deploy(read_workload(model, target), None, machine, tmp_path / "net", [])
    assert "sdot" in subprocess.check_output([ARM_CC[:-3] + "objdump", "-d", library], text=True)
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
        #include "net.h"
        int main(void) {{
          float x[{x.size}], y[{9 * COLUMNS}];
          return !fread(x, sizeof x, 1, stdin)
              || net_run(net_create(1), (const void *[]){{x}}, (void *[]){{y}})
              || !fwrite(y, sizeof y, 1, stdout);
        }}""")
    subprocess.run([ARM_CC, "main.c", library, "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    command = [QEMU, "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a76", tmp_path / "a.out"]
    ours = np.frombuffer(subprocess.check_output(command, input=x.tobytes()), "float32")
    assert_exact(ours.reshape(9, COLUMNS), x, weights)


def test_a_fault_of_a_few_steps_is_not_taken_for_rounding(target, monkeypatch, caplog):
    right = ByteUnpacking._as_floats
    monkeypatch.setattr(ByteUnpacking, "_as_floats", lambda *x: right(*x) + right(*x) / 32)
    monkeypatch.setenv("TVM_DROPLET_CACHE", "off")
    workload = read_workload(product(7)[0], target)
    assert "keeps its activations in floats" in caplog.text
    assert [task.name for task in workload.tasks] == ["unpacking_matmul_1"]


def test_a_tied_table_is_stored_once(compile_library, tmp_path):
    g = Builder()
    levels = g.rng.integers(256, size=(4001, 8, 16), dtype="uint8")
    scales = g.weights(4001, 8).astype(ml_dtypes.bfloat16).astype("float32")
    x = g.GatherBlockQuantized(
        levels.reshape(4001, -1), "ids", scales, out=["rows"], block_size=32, **CONTRIB
    )
    g.MatMulNBits(
        x, levels, scales, out=["y"], K=256, N=4001, block_size=32, accuracy_level=4, **CONTRIB
    )
    library = compile_library(g.model({"ids": ([2], "int64")}, ["rows", "y"]))
    nibbles = np.stack([levels & 15, levels >> 4], -1).reshape(4001, 8, 32)
    table = ((nibbles - 8.0) * scales[..., None]).reshape(4001, -1)
    np.testing.assert_array_equal(library([4000, -3])[0], table[[4000, -3]])
    assert (tmp_path / "model.so").stat().st_size < 1.5 * levels.nbytes


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "axes"),
    [(ml_dtypes.int4, False, (0, 1)), (ml_dtypes.uint4, True, (1, 0)), ("uint8", True, (0, 1))],
)
def test_a_quantised_table(dtype, has_zeros, axes, compile_and_compare):
    g, is_packed = Builder(), dtype == "uint8"
    table = g.rng.integers(256, size=(40, 24) if is_packed else (40, 40)).astype(dtype)
    scales = g.weights(*((40, 3) if axes[1] else (3, 40)))
    zeros = [
        g.rng.integers(256, size=(40, 2) if is_packed else scales.shape).astype(dtype)
    ] * has_zeros
    settings = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16}
    g.GatherBlockQuantized(table, "ids", scales, *zeros, out=["y"], **settings, **CONTRIB)
    compile_and_compare(g.model({"ids": ([2, 3], "int64")}, ["y"]))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "float16"])
def test_floats_that_were_widened_are_stored_narrow_again(dtype, compare, tmp_path):
    """With a tied table, and for the sake of a single row, which would wait for them."""
    g = Builder()
    table = g.weights(1000, 512).astype(dtype).astype("float32")
    g.MatMul(g.Gather(table, "ids"), table.T.copy(), out=["y"])
    workload = compare(g.model({"ids": (["n"], "int64")}, ["y"]), {"n": "1..5"}, [1], [5])
    assert workload.model.reference.tolerance.relative == 1e-3
    assert (tmp_path / "model.so").stat().st_size < 0.65 * table.nbytes
