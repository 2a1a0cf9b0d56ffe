"""The library file, and what loading and calling one guards against."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import te

from tvm_droplet.compiler.export import write_library
from tvm_droplet.compiler.variants import Scheduled
from tvm_droplet.errors import InputError, TuningError
from tvm_droplet.runtime import threads as cpu
from tvm_droplet.runtime.cores import allowed_cpus
from tvm_droplet.runtime.loading import load
from tvm_droplet.runtime.metadata import Signature
from tvm_droplet.runtime.tensors import specs_of
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner import export as exporting
from tvm_droplet.tuner.workload import of_kernels
from tvm_droplet.verify.unscheduled import UnscheduledKernel

A, B = np.arange(6, dtype="float32"), np.full(6, 2, "float32")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


def kernel(combine):
    """The output stands between the inputs."""
    a, b = te.placeholder((6,), name="a"), te.placeholder((6,), name="b")
    return te.create_prim_func([a, te.compute((6,), lambda i: combine(a[i], b[i])), b])


SUBTRACT, MULTIPLY = kernel(lambda a, b: a - b), kernel(lambda a, b: a * b)


def export(path, target, **functions):
    exporting.export(of_kernels("k", functions, {}), None, TargetMachine(target), path, {})
    return path


@pytest.fixture(scope="module")
def subtract_file(tmp_path_factory, target):
    return export(tmp_path_factory.mktemp("library") / "subtract.so", target, main=SUBTRACT)


def test_one_kernel_is_called_by_position_or_by_name(subtract_file):
    library = load(subtract_file)
    np.testing.assert_array_equal(library(A, B), A - B)
    np.testing.assert_array_equal(library.run({"b": B, "a": A[::-1]})[0], A[::-1] - B)


def test_several_kernels_are_indexed(target, tmp_path):
    library = load(export(tmp_path / "two.so", target, subtract=SUBTRACT, multiply=MULTIPLY))
    np.testing.assert_array_equal(library["subtract"](A, B), A - B)
    np.testing.assert_array_equal(library["multiply"](A, B), A * B)
    with pytest.raises(InputError, match=r"choose one, as in library\['subtract'\]"):
        library(A, B)
    with pytest.raises(InputError, match="no 'divide'; it holds subtract, multiply"):
        library["divide"]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda library: library(A), r"takes 2 inputs \(a, b\), not 1"),
        (lambda library: library(A, B[:5]), "'b' must have the shape 6, not 5"),
        (lambda library: library(A.astype("float64"), B), "'a' must be float32, not float64"),
        (lambda library: library.run({"a": A, "c": B}), "no input 'c'; the inputs are 'a', 'b'"),
        (lambda library: library.run({"a": A}), "no array was given for the input 'b'"),
        (lambda library: library.run(A), "must be a dict"),
    ],
)
def test_wrong_inputs(call, reason, subtract_file):
    with pytest.raises(InputError, match=reason):
        call(load(subtract_file))


def test_a_file_exported_anew_loads_anew(target, tmp_path):
    old = load(export(tmp_path / "kernel.so", target, main=SUBTRACT))
    new = load(export(tmp_path / "kernel.so", target, main=MULTIPLY))
    np.testing.assert_array_equal([old(A, B), new(A, B)], [A - B, A * B])


def test_a_failed_check_leaves_no_file(target, tmp_path):
    signature = Signature("main", "main", specs_of("ab", [A, B]), specs_of("c", [A]), [1])
    products = UnscheduledKernel(tvm.IRModule({"main": MULTIPLY})).reference({})
    with pytest.raises(TuningError, match="was not written, for main is wrong"):
        write_library(
            *(
                Scheduled(tvm.IRModule({"main": SUBTRACT}), None),
                [signature],
                [[products]],
            ),
            *(TargetMachine(target), tmp_path / "kernel.so"),
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: b"plain text", "not a library that tvm_droplet exported"),
        (lambda data: data.replace(b'"format": 8', b'"format": 9'), "has library format 9"),
    ],
)
def test_unusable_files(damage, reason, subtract_file, tmp_path):
    (tmp_path / "bad.so").write_bytes(damage(subtract_file.read_bytes()))
    with pytest.raises(InputError, match=reason):
        load(tmp_path / "bad.so")


@on_x86
def test_a_library_for_another_cpu_is_not_loaded(subtract_file, tmp_path):
    (tmp_path / "xop.so").write_bytes(subtract_file.read_bytes().replace(b'"cx8"', b'"xop"'))
    with pytest.raises(InputError, match="this CPU lacks xop"):
        load(tmp_path / "xop.so")


@pytest.mark.skipif(cpu.usable_cores() < 2, reason="needs two cores")
def test_the_thread_count_holds_even_after_tvm_has_started_a_smaller_pool():
    script = (
        "import tvm; from tvm_droplet.runtime.threads import call_on_threads as call;"
        "size = tvm.runtime.num_threads; print(size(), call(2, size), call(1, size))"
    )
    environment = os.environ | {"TVM_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["1", "2", "1"]


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="needs two cores")
def test_a_pool_that_stops_at_the_fast_cores_is_widened():
    program = """
import tvm
from tvm_droplet.runtime.threads import use_every_kind_of_core
tvm.get_global_func("runtime.config_threadpool")(1, 1)  # as if one core were fast
use_every_kind_of_core(2)
print(tvm.runtime.num_threads())
"""
    environment = os.environ | {"TVM_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"2\n"
