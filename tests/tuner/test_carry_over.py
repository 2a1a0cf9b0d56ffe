"""Work directories of a release, opened after the graph passes have changed."""

import json
import shutil

import pytest
from onnx.helper import make_node as node
from support import FORMAT_1, drive, make_context
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.compiler import winograd
from tvm_droplet.report.page import write_report
from tvm_droplet.runtime.host import architecture
from tvm_droplet.search.core.sketch import tiles_of
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.database import ranked_records
from tvm_droplet.workdir.records import RECORDS, WORKLOADS

pytestmark = pytest.mark.usefixtures("warm_workers")

NOTICE = "are not in the model as it is compiled now"


def tune(model, folder, trials=0, **options):
    return tvm_droplet.tune(model, work_dir=folder, trials=trials, progress=False, **options)


def inner_tiles(record):
    return [tile[1:] for tile in tiles_of(record.trace)]


@pytest.fixture(scope="module")
def model(make_model):
    """The one whose tasks are in ``model-workloads-1.json``."""
    nodes = [
        node("Conv", ["x", "u", "bias"], ["a"], pads=[1] * 4, strides=[2, 2]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "v"], ["c"], pads=[1] * 4),
        node("Conv", ["c", "w", "bias"], ["d"], pads=[1] * 4, group=32),
        node("Add", ["d", "b"], ["e"]),
        node("GlobalAveragePool", ["e"], ["f"]),
        node("Flatten", ["f"], ["g"]),
        node("Gemm", ["g", "dense"], ["y"], transB=1),
    ]
    weights = {"u": (32, 3, 3, 3), "v": (32, 32, 3, 3), "w": (32, 1, 3, 3), "dense": (8, 32)}
    return make_model(nodes, {"x": [1, 3, 32, 32]}, {**weights, "bias": (32,)})


@pytest.fixture
def released(tmp_path, target):
    """A directory with a record for each of those workloads."""
    (folder := tmp_path / "run").mkdir()
    shutil.copy(FORMAT_1.parent / "model-workloads-1.json", folder / WORKLOADS)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    for line in (folder / WORKLOADS).read_text().splitlines():
        func = ms.database.Workload.from_json(json.loads(line)).mod["main"]
        drive(make_context(func, target, tvm_droplet.DropletSearch()), 1, database=database)
    return folder


def test_kernels_that_still_exist_keep_their_records(model, released, caplog):
    """A pass that changes one of these four moves it to the next test."""
    before = (released / RECORDS).read_bytes()
    assert [task.secs is not None for task in tune(model, released).tasks] == [True] * 4
    # A default schedule that beats a record is appended.
    assert (released / RECORDS).read_bytes().startswith(before) and NOTICE not in caplog.text


def test_a_replaced_kernel_seeds_its_successor(
    model, released, target, monkeypatch, caplog, tmp_path, assert_agrees
):
    before, old = (released / RECORDS).read_bytes(), read_workload(model, target).tasks[1]
    monkeypatch.setattr(winograd, "_LEAST_GAIN", 1000)
    workload = read_workload(model, target)
    assert (old.name, workload.tasks[1].name) == ("winograd_matmul_1", "conv2d_1")
    result = tune(workload, released)
    assert result.trials == 0 and all(task.secs for task in result.tasks)
    assert [task.trials for task in result.tasks] == [0] * 4
    assert (released / RECORDS).read_bytes().startswith(before)
    (record,) = ranked_records(result.database, old.mod)
    *_, filters, channels = inner_tiles(record)
    seeds = [inner_tiles(r) for r in ranked_records(result.database, workload.tasks[1].mod)]
    assert [] in seeds, "the default schedule is among them"
    assert {(tiles[3], tiles[-1]) for tiles in seeds if tiles} == {(filters, channels)}
    result.export(tmp_path / "model.so")
    assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, workload)
    assert tune(workload, released, 8).failed_trials == 0
    assert caplog.text.count(NOTICE) == 1


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
@pytest.mark.parametrize("name", ["module", "another model"])
def test_format_1_opens_whole_when_all_its_kernels_are_replaced(name, make_model, tmp_path, caplog):
    """It was tuned as "module": a matmul of these sizes, in other loops than a model's."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [8, 16]}, {"w": (16, 24)})
    model.graph.name = name
    result = tune(model, folder, target="llvm -mcpu=x86-64", threads=1)
    assert (folder / RECORDS).read_bytes().startswith((FORMAT_1 / RECORDS).read_bytes())
    page = write_report(folder).read_text()
    assert "not in this workload: 9 trials" in page and "not in this workload: 3 trials" in page
    assert (NOTICE in caplog.text) == (result.tasks[0].secs is not None) == (name == "module")
    if name == "module":
        mod = read_workload(model, tvm_droplet.host_target()).tasks[0].mod
        records = result.database.get_all_tuning_records()
        own = result.database.commit_workload(mod)
        old = next(
            r for r in records if len(tiles_of(r.trace)) == 3 and not r.workload.same_as(own)
        )
        assert tiles_of(old.trace) in [
            tiles_of(r.trace) for r in ranked_records(result.database, mod)
        ]
