"""Object files that last from one run to the next."""

import os
from dataclasses import replace

import onnx
import pytest
import tvm
from onnx.helper import make_node as node
from support import run_command
from tvm import te
from tvm.target import Target

from tvm_droplet.cache import version
from tvm_droplet.cache.folder import VARIABLE
from tvm_droplet.program import object_cache, objects
from tvm_droplet.program.kernels import Kernel, Place
from tvm_droplet.program.linking import RUNTIME
from tvm_droplet.program.object_cache import cached
from tvm_droplet.program.objects import objects_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    objects._kept_object.cache_clear()
    return tmp_path / "tvm_droplet" / "objects"


def ask(name, code):
    return cached([name], lambda: code)


def adding(number):
    a = te.placeholder((1, 8), "float32", "a")
    func = te.create_prim_func([a, te.compute((1, 8), lambda i, j: a[i, j] + number, "b")])
    return Kernel.of("add", func)


def test_an_entry_is_private_and_is_found_by_its_recipe(folder):
    assert [ask("a", b"1"), ask("a", b"2"), ask("b", b"3")] == [b"1", b"1", b"3"]
    assert not any(x.stat().st_mode & 0o077 for x in [folder.parent, folder, *folder.iterdir()])


def test_another_version_compiles_anew(folder, monkeypatch):
    ask("a", b"old")
    assert (
        tvm.__version__ in object_cache._COMPILER
        and version.PACKAGE_DIGEST in object_cache._COMPILER
    )
    monkeypatch.setattr(object_cache, "_COMPILER", "another")
    assert ask("a", b"new") == b"new"


@pytest.mark.parametrize("name", ["layers/dense.py", "program/c/team.c", "program/c/runtime.h"])
def test_our_own_source_is_a_part_of_the_version(name, tmp_path, monkeypatch):
    monkeypatch.setattr(version, "__file__", str(tmp_path / "cache" / "version.py"))
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("1")
    before = version._digest_of_sources()
    (tmp_path / name).write_text("2")
    assert version._digest_of_sources() != before


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"old", b"odd")),
        lambda path: path.chmod(0o620),
    ],
)
def test_an_entry_that_cannot_be_trusted_is_rebuilt(damage, folder):
    ask("a", b"old")
    damage(*folder.iterdir())
    assert [ask("a", b"new"), ask("a", b"newer")] == [b"new", b"new"]


def test_one_entry_does_not_pass_for_another(folder):
    ask("a", b"1"), ask("b", b"2")
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert [ask("a", b"3"), ask("b", b"4")] == [b"3", b"4"]


@pytest.mark.parametrize(("level", "mode"), [(".", 0o770), (".", 0o707), ("..", 0o777)])
def test_a_folder_that_others_can_write_is_not_used(level, mode, folder):
    ask("a", b"old")
    (folder / level).chmod(mode)
    assert [ask("a", b"new"), ask("b", b"other")] == [b"new", b"other"]
    assert len(list(folder.iterdir())) == 1


def test_another_users_folder_is_not_used(folder, monkeypatch):
    ask("a", b"old")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert ask("a", b"new") == b"new"


def test_it_is_in_the_home_folder_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert [ask("a", b"1"), ask("a", b"2")] == [b"1", b"2"] and not list(tmp_path.iterdir())
    (tmp_path / "home").mkdir()
    ask("a", b"3")
    assert len(list(tmp_path.glob("home/.cache/tvm_droplet/objects/*"))) == 1


def test_an_entry_that_cannot_be_written_is_no_error(folder):
    ask("a", b"old")
    (entry,) = folder.iterdir()
    entry.unlink(), entry.mkdir()
    assert ask("a", b"new") == b"new"


def test_the_entries_that_were_used_last_stay(folder, monkeypatch):
    monkeypatch.setattr(object_cache, "_MOST_BYTES", 2500)
    monkeypatch.setattr(object_cache, "_STORES_PER_TRIM", 1)
    ask("used", bytes(1000)), ask("idle", bytes(1000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    ask("used", b""), ask("new", bytes(1000))
    assert [len(ask(name, b"")) for name in ("used", "new", "idle")] == [1000, 1000, 0]


def test_all_that_decides_a_kernels_code_is_in_its_key(folder, target):
    kernel = adding(1)
    others = [
        replace(kernel, func=adding(2).func),  # as if their digests had collided
        replace(kernel, name="other"),
        replace(kernel, is_of_model=False),
        replace(kernel, places=(None, Place((1, 16), (0, 8)))),
    ]
    for other in kernel, kernel, *others:
        objects._kept_object.cache_clear()
        objects_of([other], target)
    objects_of([kernel], Target("llvm"))
    objects_of([kernel], target)
    with tvm.transform.PassContext(config={"tirx.disable_vectorize": True}):
        objects_of([kernel], target)
    assert len(list(folder.iterdir())) == 1 + len(others) + 2


def test_code_from_a_users_own_pass_is_not_kept(folder, target):
    own = tvm.tirx.transform.prim_func_pass(lambda func, *_: func, 0, "own")
    with tvm.transform.PassContext(config={"tirx.add_lower_pass": [[tvm.tirx.const(1), own]]}):
        assert objects_of([adding(1)], target)
    assert not folder.exists()


def test_a_test_that_patches_the_compiler_is_apart_from_the_cache(folder, target, monkeypatch):
    right = objects_of([adding(1)], target)
    monkeypatch.setattr(objects, "ready_kernel", lambda *_, **__: adding(2).func)
    assert objects_of([adding(1)], target) != right
    objects_of([adding(3)], target)
    assert len(list(folder.iterdir())) == 1


def test_a_second_process_compiles_nothing(folder, make_model, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Softmax", ["a"], ["y"])]
    onnx.save(make_model(nodes, {"x": ["n", 8]}, {"w": (8, 16)}), tmp_path / "model.onnx")
    command = "tune", "model.onnx", "--shape", "n=1..4", "--trials", "0", "-o", "model.so"
    entries = []
    for _ in range(2):
        done = run_command(*command, cwd=tmp_path)
        assert "verified library" in done.stdout, done.stderr
        entries.append({path: path.stat().st_ino for path in folder.iterdir()})
    assert entries[0] == entries[1] and len(entries[0]) > len(list(RUNTIME.glob("*.c"))) - 2
