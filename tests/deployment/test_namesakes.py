"""A library runs its own code, and takes nothing else's name."""

import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node as node

from tvm_droplet import InputError
from tvm_droplet.deployment.files import Files
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.deploying import deploy
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

# The linked library is there first, so the loader prefers its symbols to those of the opened one.
RELOADING = """#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) {
  void *both[] = {dlopen(NULL, RTLD_NOW), dlopen(words[1], RTLD_NOW)};
  for (int i = 0; i < 2; i++) {
    void *(*create)(int) = dlsym(both[i], words[2]);
    int (*run)(void *, float **, float **) = dlsym(both[i], words[3]);
    float x = 1, y = 0, *inputs[] = {&x}, *outputs[] = {&y};
    if (run(create(1), inputs, outputs)) return 1;
    printf("%g ", y);
  }
}"""
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]


@pytest.fixture(scope="module")
def times(make_model, target):
    def make(factor):
        model = make_model(
            [node("Mul", ["x", "w"], ["y"])], {"x": [1]}, {"w": np.float32([factor])}
        )
        return read_workload(model, target)

    return make


@pytest.fixture(scope="module")
def deployed(times, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("namesakes")
    (folder / "my__net-0+h0-py3-none-any.whl").touch()  # as an earlier release named it
    return deploy(times(2), None, TargetMachine(target), folder / "My__Net")[0]


def reloading(linked, opened, prefix, folder):
    (folder / "main.c").write_text(RELOADING)
    linking = ["-Wl,--no-as-needed", linked, f"-Wl,-rpath,{linked.parent}", "-ldl"]
    subprocess.run(["cc", "main.c", *linking], cwd=folder, check=True)
    return subprocess.check_output([folder / "a.out", opened, f"{prefix}_create", f"{prefix}_run"])


def test_a_program_that_links_a_deployment_and_opens_a_newer_one(deployed, times, target, tmp_path):
    (newer, *_), _ = deploy(
        times(3), None, TargetMachine(target), tmp_path / "My__Net", ["generic"]
    )
    assert reloading(deployed[0], newer, "My__Net", tmp_path) == b"2 3 "


def test_a_program_that_links_an_exported_model_and_opens_another(times, target, tmp_path):
    paths = [tmp_path / "library.so", tmp_path / "newer.so"]  # the first as it names itself
    for factor, path in enumerate(paths, start=2):
        export(times(factor), None, TargetMachine(target), path, {})
    assert reloading(*paths, "tvm_droplet", tmp_path) == b"2 3 "


def test_a_library_of_kernels_looks_up_none_of_its_own_symbols(target, tmp_path):
    workload = read_workload("matmul:m=128,k=32,n=64", target)
    export(workload, None, TargetMachine(target), tmp_path / "kernel.so", {})
    listing = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", tmp_path / "kernel.so"]
    own = set(subprocess.check_output(listing, text=True).split())
    relocations = subprocess.check_output(["readelf", "-rW", tmp_path / "kernel.so"], text=True)
    assert own and not own.intersection(relocations.split())


def test_pip_takes_the_wheel_and_the_name_stays_free_for_the_next(deployed, tmp_path, monkeypatch):
    library, header, wheel = deployed
    assert list(wheel.parent.glob("*.whl")) == [wheel]
    subprocess.run([*PIP, "--target", tmp_path, wheel], check=True)
    program = "import My__Net; print(My__Net.load()([4]))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[8.]\n"
    monkeypatch.syspath_prepend(tmp_path)
    installed = f"cc -B{library.parent} -isystem {header.parent}"
    assert Files.at(wheel.parent / "My__Net", installed).library == library


def test_two_names_that_are_one_to_pip_do_not_share_a_folder(deployed):
    with pytest.raises(InputError, match="beside 'My__Net': to pip they are one name"):
        Files.at(deployed[0].parent / "my_net", None)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sem", "the C library has sem_destroy"),
        ("pthread_mutex", "the C library has pthread_mutex_destroy"),
        ("epoll", "the C library has epoll_create"),
        ("sync_file", "the C library has sync_file_range"),
        ("c", "-lc means"),
        ("gcc", "-lgcc means"),
        ("features", "features.h would hide"),
        ("stdint", "stdint.h would hide"),
        ("lambda", "it is a keyword"),
        ("json", "it is a standard module"),
        ("NumPy", "the package numpy is installed"),
        ("ml__dtypes", "the package ml.dtypes is installed"),
        ("tvm", "the package apache.tvm is installed"),
        ("_net", "inner underscores"),
        ("net_", "inner underscores"),
    ],
)
def test_a_name_that_is_taken(name, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        Files.at(tmp_path / "dist" / name, None)
    assert not list(tmp_path.iterdir())
