"""What one run leaves in the user's cache, and what the next makes of it."""

import os
import threading

import numpy as np
import pytest
from onnx.helper import make_node as node
from tvm import te

import tvm_droplet
from tvm_droplet.cache import machines
from tvm_droplet.cache.folder import VARIABLE, cache_folder, entries_in
from tvm_droplet.cache.machines import Memory
from tvm_droplet.cli import main
from tvm_droplet.compiler.variants import schedule
from tvm_droplet.cpu.cpu import Cpu, Habits
from tvm_droplet.experience.belief import Belief
from tvm_droplet.experience.experience import Experience
from tvm_droplet.experience.likeness import Likeness
from tvm_droplet.experience.starts import likeness_of, start_for
from tvm_droplet.layers.default import default_schedule
from tvm_droplet.layers.settings import noted_in
from tvm_droplet.loops.default import _options_of
from tvm_droplet.loops.plans.cheapest import cheapest_plan
from tvm_droplet.loops.plans.plan import plan_from
from tvm_droplet.search.plans.sketch import plan_of
from tvm_droplet.search.templates import settings_of
from tvm_droplet.tuner import probe, remembering
from tvm_droplet.workdir.database import ranked_records
from tvm_droplet.zoo.kernels import make_kernel

pytestmark = pytest.mark.usefixtures("warm_workers", "folder")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, but for the objects that other tests have compiled."""
    shared, own = cache_folder() / "objects", tmp_path / "cache"
    shared.mkdir(0o700, exist_ok=True), own.mkdir(0o700)
    (own / "objects").symlink_to(shared)
    monkeypatch.setenv(VARIABLE, str(own))
    return own


def knowing(*digests):
    experience = Experience()
    for digest in digests:
        experience.of(Likeness(digest, ("layer",), (1, 1, 1))).settings = {"unroll": 4}
    return experience


def dense(make_model, rows, name="w"):
    return make_model([node("MatMul", ["x", name], ["y"])], {"x": [rows, 64]}, {name: (64, 96)})


def tune(workload, folder, trials, **options):
    return tvm_droplet.tune(workload, work_dir=folder, trials=trials, progress=False, **options)


def settings_in(result, target):
    program = schedule(result._workload.model, result.database, target).program
    return noted_in(program.kernels[0].func)[1]


def test_a_tuned_kernel_starts_from_its_best_unless_its_directory_has_records(
    make_model, tmp_path, target, folder
):
    model, memory = dense(make_model, 48, "secret_name"), Memory.of(target)
    tuned = tune(model, tmp_path / "first", 6)
    best = settings_of(ranked_records(tuned.database, tuned._workload.tasks[0].mod)[0].trace)
    assert settings_in(tune(model, tmp_path / "second", 0), target) == best
    assert b"secret" not in memory.path.read_bytes() and memory.path.stat().st_size < 2000

    other = memory.recall()
    (known,) = other.kernels.values()
    known.settings["unroll"] = unroll = 1 if best["unroll"] == 4 else 4
    memory.keep(other, Experience())
    assert settings_in(tune(model, tmp_path / "third", 0), target)["unroll"] == unroll
    assert settings_in(tune(model, tmp_path / "first", 0), target) == best


def test_an_unseen_layer_has_the_habits_and_its_relatives_wins(
    make_model, tmp_path, target, assert_agrees
):
    (task,) = tune(dense(make_model, 40), tmp_path / "first", 0)._workload.tasks
    experience = Experience(Habits(unroll=4))
    lessons = experience.of(likeness_of(task.func)).lessons
    lessons["copy: False to True"] = Belief(0.15, 0.01)
    lessons["unroll stores: True to False"] = Belief(0.02, 0.05)  # which may well be noise
    Memory.of(target).keep(experience, Experience())
    result = tune(model := dense(make_model, 56), tmp_path / "second", 0)
    settings = settings_in(result, target)
    assert (settings["unroll"], settings["copy"], settings["unroll stores"]) == (4, True, True)
    result.export(tmp_path / "model.so")
    assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, result._workload)


def test_a_kernels_plan_seeds_its_relative_and_has_no_names(tmp_path, target):
    def product(rows):
        a, b = (
            te.placeholder((rows, 64), name="secret_a"),
            te.placeholder((64, 64), name="secret_b"),
        )
        k = te.reduce_axis((0, 64), "secret_k")
        c = te.compute((rows, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="secret_c")
        return te.create_prim_func([a, b, c])

    tune(product(48), tmp_path / "first", 12)
    (known,) = Memory.of(target).recall().kernels.values()
    assert known.lessons and b"secret" not in Memory.of(target).path.read_bytes()
    result = tune(product(96), tmp_path / "second", 1)
    records = ranked_records(result.database, result._workload.tasks[0].mod)
    (seed,) = next(filter(None, (plan_of(record.trace) for record in records)))
    theirs = plan_from(known.plan)[0]
    assert (seed.vector, seed.order, seed.copies) == (theirs.vector, theirs.order, theirs.copies)
    assert seed.tile[1:] == theirs.tile[1:]


@pytest.mark.parametrize(("rows", "is_good"), [(48, True), (96, True), (96, False)])
def test_without_trials_a_relatives_plan_is_taken_unless_it_looks_slow(
    rows, is_good, target, tmp_path
):
    experience, func = Experience(), make_kernel(f"matmul:m={rows},k=64,n=64")
    relative = make_kernel("matmul:m=48,k=64,n=64")
    (tiling,) = cheapest_plan(_options_of(relative, Cpu.of(target)))
    changes = {"unroll_stores": True} if is_good else {"tile": (1, 1, 1)}
    experience.of(likeness_of(relative)).plan = [tiling._replace(**changes)]
    scripts = (
        x.mod.script()
        for x in (
            start_for(func, target, experience, is_of_model=False),
            default_schedule(func, target),
        )
    )
    assert (len(set(scripts)) == 2) == is_good
    Memory.of(target).keep(experience, Experience())
    tune(func, tmp_path, 0).export(tmp_path / "kernel.so")
    a, b = np.ones((rows, 64), "float32"), np.ones((64, 64), "float32")
    assert (tvm_droplet.load(tmp_path / "kernel.so")(a, b) == 64).all()


def test_a_new_cpu_is_probed_once_and_only_without_trials(
    make_model, tmp_path, target, monkeypatch
):
    probes = []
    monkeypatch.setattr(remembering, "probe", lambda *x: probes.append(probe.probe(*x)))
    monkeypatch.setattr(probe, "_CHAINS", ((8, 64, 96, 1), (24, 512, 160, 1)))
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 512]}, {"w": (512, 512)})
    tune(model, tmp_path / "tuned", 1), tune(dense(make_model, 4), tmp_path / "small", 0)
    assert not probes
    tune(model, tmp_path / "first", 0), tune(model, tmp_path / "second", 0)
    experience = Memory.of(target).recall()
    assert len(probes) == 1 and experience.is_probed
    assert sum(bool(known.lessons) for known in experience.kernels.values()) == 4


def test_each_cpu_and_number_of_threads_has_its_own_entry(target):
    others = [tvm_droplet.host_target(threads=threads) for threads in (1, 3)]
    Memory.of(others[0]).keep(knowing("a"), Experience())
    assert Memory.of(others[0]).recall().kernels and not Memory.of(others[1]).recall().kernels


def test_runs_side_by_side_lose_nothing(target):
    memory = Memory.of(target)
    memory.keep(before := knowing("old"), Experience())
    runs = [
        threading.Thread(target=memory.keep, args=(knowing("old", str(n)), before))
        for n in range(8)
    ]
    [run.start() for run in runs], [run.join() for run in runs]
    assert set(memory.recall().kernels) == {"old", *map(str, range(8))}


def test_a_run_that_is_killed_while_it_writes_leaves_the_entry_whole(target, monkeypatch):
    memory = Memory.of(target)
    memory.keep(knowing("old"), Experience())
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: None)
        memory.keep(knowing("new"), Experience())
    assert set(memory.recall().kernels) == {"old"}
    memory.keep(knowing("later"), Experience())
    assert set(memory.recall().kernels) == {"old", "later"}


def test_it_keeps_the_latest_kernels(target, monkeypatch):
    monkeypatch.setattr(machines, "_MOST_KERNELS", 2)
    for digest in "abc":
        Memory.of(target).keep(knowing(digest), Experience())
    assert list(Memory.of(target).recall().kernels) == ["b", "c"]


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, None])
def test_a_damaged_entry_counts_as_none_and_is_replaced(content, target):
    memory = Memory.of(target)
    memory.keep(knowing("old"), Experience())
    whole = memory.path.read_bytes()
    memory.path.write_bytes(whole.replace(b":4", b":3") if content is None else content)
    assert memory.recall() == Experience()
    memory.keep(knowing("new"), Experience())
    assert set(memory.recall().kernels) == {"new"}


@pytest.mark.parametrize("value", ["off", "OFF", "/proc/none/cache"])
def test_it_may_be_off_or_unwritable(value, target, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(VARIABLE, value)
    assert Memory.of(target) is None and main(["cache"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_the_command_shows_and_clears_only_what_is_ours(target, folder, capsys):
    (folder / "objects").unlink(), (folder / "objects").mkdir()
    (theirs := folder / "objects" / "notes.txt").write_text("the user's")
    Memory.of(target).keep(knowing("a", "b"), Experience())
    assert main(["cache"]) == 0
    assert f"{target.attrs['num-cores']} thread(s): 2 tuned kernel(s)" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert not entries_in(folder / "machines") and theirs.exists()
