"""What a server does to a library, whether it was exported or deployed."""

import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import tvm
from onnx.helper import make_node as node
from support import wait_until

from tvm_droplet import InputError, load
from tvm_droplet.runtime import on_tvm
from tvm_droplet.runtime.cores import allowed_cpus, usable_cores
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import host_target
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

SIZE = 1024
WEIGHTS = np.random.default_rng(0).integers(-2, 3, (SIZE, SIZE)).astype("float32")
X, SHIFT = WEIGHTS[:8].copy(), np.arange(SIZE, dtype="float32")
FEEDS, PRODUCT = {"x": X, "self": SHIFT}, X @ WEIGHTS
two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def models(make_model):
    def make(combine):
        nodes = [node("MatMul", ["x", "w"], ["product"]), node(combine, ["product", "self"], ["y"])]
        inputs, outputs = {"x": [8, SIZE], "self": [SIZE]}, {"y": "float32", "product": "float32"}
        return make_model(nodes, inputs, {"w": WEIGHTS}, outputs=outputs)

    return make("Add"), make("Sub")


@pytest.fixture(scope="module", params=["exported", "deployed"])
def files(request, models, tmp_path_factory):
    """One that adds, and one that subtracts."""
    machine, paths = TargetMachine(host_target(threads=2)), []
    for model in models:
        workload, folder = read_workload(model, machine.target), tmp_path_factory.mktemp("serving")
        if request.param == "exported":
            export(workload, None, machine, folder / "libnet.so", {})
        else:
            deploy(workload, None, machine, folder / "net")
        paths.append(folder / "libnet.so")
    return paths


@pytest.fixture(scope="module")
def library(files):
    return load(files[0])


def is_right(library, scale=1):
    y, product = library.run({**FEEDS, "x": scale * X})
    return (product == scale * PRODUCT).all() and (y == product + SHIFT).all()


def aligned_like(array, skew=0):
    room = np.empty(array.nbytes + 128, "uint8")
    start = -room.ctypes.data % 64 + skew
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


_SERVER = """
import os, sys, threading, time
import numpy as np, psutil
from tvm_droplet import load

vars(os).pop("memfd_create", None)  # as in conda's builds of Python

def busy_threads(library):
    before = {thread.id for thread in psutil.Process().threads()}
    assert library(np.zeros((8, 1024), "f"), np.ones(1024, "f"))[0].min() == 1
    new = {thread.id for thread in psutil.Process().threads()} - before
    helpers = new - {thread.native_id for thread in threading.enumerate()}
    assert all(os.sched_getaffinity(thread) == os.sched_getaffinity(os.getpid()) for thread in new)
    return 1 + len(helpers)

def in_child(name, prepare):
    if not (child := os.fork()):
        print(name, busy_threads(prepare() or library), flush=True)
        sys.exit()  # as gunicorn's workers do, with all destructors
    assert os.waitpid(child, 0)[1] == 0

def limited(**options):
    os.environ["TVM_NUM_THREADS"] = "1"
    return load(sys.argv[1], **options)

def from_a_pinned_thread():
    def call():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print("pinned", busy_threads(library), flush=True)

    (caller := threading.Thread(target=call)).start()
    sys.exit(caller.join())

def after_the_main_thread():
    threading.main_thread().join()
    busy_threads(library)
    print("late")

library = load(sys.argv[1])
print("parent", busy_threads(library), flush=True)
in_child("forked", lambda: None)
in_child("closed", lambda: library.close() or load(sys.argv[1]))
in_child("share", lambda: load(sys.argv[1], threads=1))
in_child("taskset", lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]))
in_child("pinned", from_a_pinned_thread)
in_child("variable", limited)
in_child("asked", lambda: limited(threads=2))
threading.Thread(target=after_the_main_thread).start()
"""


@two_cores
def test_forks_and_limits(files):
    environment = {name: value for name, value in os.environ.items() if name != "TVM_NUM_THREADS"}
    command = [sys.executable, "-c", _SERVER, files[0]]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert printed.splitlines() == [
        *("parent 2", "forked 2", "closed 2", "share 1"),
        *("taskset 1", "pinned 2", "variable 1", "asked 2", "late"),
    ]


_PINNED = """
import os, sys
import numpy as np, psutil
from tvm_droplet import load

os.sched_setaffinity(0, pin := {max(os.sched_getaffinity(0))})
assert psutil.Process().num_threads() == 1  # no other has kept the process's cores
library = load(sys.argv[1])
library(np.zeros((8, 1024), "f"), np.ones(1024, "f"))
assert os.sched_getaffinity(0) == pin
print([len(os.sched_getaffinity(thread.id)) > 1 for thread in psutil.Process().threads()])
"""
_PINNED_IN_C = """#include <dirent.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include "net.h"
int main(void) {
  cpu_set_t mask = {0};
  CPU_SET(sched_getcpu(), &mask);
  if (sched_setaffinity(0, sizeof mask, &mask)) return 1;
  static float x[8 * 1024], shift[1024], y[8 * 1024], product[8 * 1024];
  if (net_run(net_create(2), (const void *[]){x, shift}, (void *[]){y, product})) return 1;
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(threads));)
    if (atoi(entry->d_name) && !sched_getaffinity(atoi(entry->d_name), sizeof mask, &mask))
      printf("%s ", CPU_COUNT(&mask) > 1 ? "free" : "pinned");
}"""


@two_cores
@pytest.mark.parametrize("files", ["exported"], indirect=True)
def test_a_pinned_main_thread_keeps_its_workers(files):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "TVM_NUM_THREADS": ""}
    printed = subprocess.check_output([sys.executable, "-c", _PINNED, files[0]], env=environment)
    assert printed == b"[False, True]\n"


@two_cores
@pytest.mark.parametrize("files", ["deployed"], indirect=True)
def test_a_pinned_c_program_keeps_its_workers_unless_taskset_has_taken_them(files, tmp_path):
    (tmp_path / "main.c").write_text(_PINNED_IN_C)
    folder, program = files[0].parent, tmp_path / "a.out"
    flags = ["-D_GNU_SOURCE", f"-I{folder}", files[0], f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", "main.c", *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([program]) == b"pinned free "
    assert subprocess.check_output(["taskset", "-c", str(allowed_cpus()[0]), program]) == b"pinned "


def test_short_lived_threads_leave_none_behind(library):
    def count_after(calls):
        for _ in range(calls):
            with ThreadPoolExecutor(1) as caller:
                assert caller.submit(is_right, library).result()
        return psutil.Process().num_threads()

    first = count_after(1)
    count_after(20)
    wait_until(lambda: psutil.Process().num_threads() <= first)  # the last may still be ending


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_call_at_once(threads, files):
    library = load(files[0], threads=threads)
    with ThreadPoolExecutor(2 * len(allowed_cpus()) + 1) as callers:
        assert all(callers.map(lambda scale: is_right(library, scale), range(60)))


def test_a_call_does_not_wait_for_another(models, target, tmp_path, monkeypatch):
    export(read_workload(models[0], target), None, TargetMachine(target), tmp_path / "net.so", {})
    library, both, flatten = load(tmp_path / "net.so"), threading.Barrier(2), on_tvm._flatten
    monkeypatch.setattr(on_tvm, "_flatten", lambda result: (both.wait(60), flatten(result))[1])
    with ThreadPoolExecutor(2) as callers:
        assert all(callers.map(is_right, [library] * 2))


def test_closing_and_dropping_free_the_weights(files):
    def memory_after(loads):
        for number in range(loads):
            library = load(files[0])
            assert is_right(library)
            if number % 2:
                library.close()
                kept.append(library)
        return psutil.Process().memory_info().rss, len(psutil.Process().memory_maps(grouped=False))

    kept = []
    gc.collect()
    (memory, maps), (later_memory, later_maps) = memory_after(4), memory_after(30)
    assert later_memory - memory < 5 * WEIGHTS.nbytes and later_maps - maps < 15
    with pytest.raises(InputError, match="the library is closed"):
        is_right(kept[0])


def test_closing_lets_the_calls_under_way_end(files):
    def call_until_closed():
        with pytest.raises(InputError, match="closed"):
            while is_right(library):
                has_begun.set()

    has_begun = threading.Event()
    with ThreadPoolExecutor(2) as callers, load(files[0]) as library:
        calls = [callers.submit(call_until_closed) for _ in range(2)]
        assert has_begun.wait(60)
    assert [call.exception() for call in calls] == [None, None]


def test_a_file_copied_over_a_loaded_one(files, tmp_path):
    old = load(shutil.copyfile(files[0], tmp_path / "net.so"))
    new = load(shutil.copyfile(files[1], tmp_path / "net.so"))
    assert is_right(old)
    np.testing.assert_array_equal(new(X, SHIFT)[0], PRODUCT - SHIFT)


def test_it_goes_to_a_worker_process(files, tmp_path, monkeypatch):
    monkeypatch.chdir(files[0].parent)
    library = load(files[0].name)
    monkeypatch.chdir(tmp_path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(library.run, [FEEDS])[1], PRODUCT)


def test_a_worker_never_gets_another_model(files, tmp_path):
    sent = pickle.dumps(load(shutil.copyfile(files[0], tmp_path / "net.so")))
    shutil.copy2(files[1], tmp_path / "net.so")
    received = pickle.loads(sent)
    with pytest.raises(InputError, match="has changed since it was loaded"):
        received.run(FEEDS)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    return np.broadcast_to(aligned_like(array), array.shape)


@pytest.mark.parametrize(
    "form",
    [tvm.runtime.tensor, OnlyDLPack, aligned_like, read_only, np.asfortranarray, np.ndarray.tolist],
)
def test_the_forms_of_an_input(form, library):
    np.testing.assert_array_equal(library(form(X), SHIFT)[1], PRODUCT)


def test_tvms_runtime_takes_an_aligned_input_uncopied(library, monkeypatch):
    monkeypatch.setattr(on_tvm, "_aligned_copy", None)
    np.testing.assert_array_equal(library(aligned_like(X), aligned_like(SHIFT))[1], PRODUCT)


@pytest.mark.parametrize("skew", [0, 4])
def test_outputs_go_into_the_callers_arrays(skew, library):
    x, product = aligned_like(X, skew), tvm.runtime.tensor(0 * X)
    y, _ = library.run({**FEEDS, "x": x}, out={"y": x, "product": product})
    assert y is x
    np.testing.assert_array_equal([x, product.numpy()], [PRODUCT + SHIFT, PRODUCT])


def test_the_calls_of_onnx_runtime(library, models):
    inferred = onnx.shape_inference.infer_shapes(models[0])
    session = onnxruntime.InferenceSession(inferred.SerializeToString())
    for call in (
        lambda it: it.run(None, FEEDS),
        lambda it: it.run([], FEEDS, None),
        lambda it: it.run(["product", "y"], FEEDS),
        lambda it: it.run(output_names=["product"], input_feed=FEEDS),
    ):
        np.testing.assert_array_equal(call(library), call(session))
    theirs = [(v.name, v.shape, v.type) for v in session.get_inputs() + session.get_outputs()]
    assert library.get_inputs() + library.get_outputs() == theirs
    np.testing.assert_array_equal(library(**FEEDS), library(X, self=SHIFT))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda it: it.run(["produce"], FEEDS), "no output 'produce'; did you mean 'product'"),
        (lambda it: it.run("y", FEEDS), r"must be a list, as in \['y'\]"),
        (lambda it: it.run(FEEDS, out=[X]), "out must be a dict"),
        (lambda it: it.run(FEEDS, out={"y": X[:1]}), "output 'y' must have the shape 8x1024"),
        (lambda it: it.run(FEEDS, out={"y": read_only(X)}), "writable and contiguous"),
        (lambda it: it.run(FEEDS, out={"y": X.tolist()}), "needs a CPU's array"),
        (lambda it: it(X, x=X), "'x' is given by position and by name"),
        (lambda it: it(x=X), "no array was given for the input 'self'"),
        (lambda it: it([[1], []], SHIFT), "'x' cannot be read"),
    ],
)
def test_wrong_calls(call, reason, library):
    with pytest.raises(InputError, match=reason):
        call(library)


def test_a_bad_thread_count(files, monkeypatch):
    with pytest.raises(InputError, match="threads must be a whole number of at least 1"):
        load(files[0], threads=0)
    monkeypatch.setenv("TVM_NUM_THREADS", "two")
    with pytest.raises(InputError, match="TVM_NUM_THREADS must be"):
        load(files[0])
