"""Work directories of a release, opened after the graph passes have changed."""

import json
import shutil

import pytest
import tvm
from onnx.helper import make_node as node
from support import FORMAT_1, drive, make_context
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.report.page import write_report
from tvm_droplet.runtime.host import architecture
from tvm_droplet.search.templates import settings_of
from tvm_droplet.targets.target import target_config
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.database import ranked_records
from tvm_droplet.workdir.manifest import Manifest
from tvm_droplet.workdir.records import RECORDS, WORKLOADS

pytestmark = pytest.mark.usefixtures("warm_workers")

NOTICE = "are not in the model as it is compiled now"


def tune(model, folder, trials=0, **options):
    return tvm_droplet.tune(model, work_dir=folder, trials=trials, progress=False, **options)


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
    Manifest(tvm.__version__, target_config(target), 1, "small", []).write(folder)
    return folder


def test_replaced_kernels_seed_their_successors(
    model, released, target, caplog, tmp_path, assert_agrees
):
    before, workload = (released / RECORDS).read_bytes(), read_workload(model, target)
    result = tune(workload, released)
    assert result.trials == 0 and all(task.secs for task in result.tasks)
    assert [task.trials for task in result.tasks] == [0] * 4
    assert (released / RECORDS).read_bytes().startswith(before)
    assert write_report(released).read_text().count("not in this workload: 1 trials") == 4
    result.export(tmp_path / "model.so")
    assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, workload)
    assert tune(workload, released, 8).failed_trials == 0
    assert caplog.text.count(NOTICE) == 1


def test_settings_carry_over_to_another_shape(make_model, tmp_path, target):
    def dense(rows):
        return make_model([node("MatMul", ["x", "w"], ["y"])], {"x": [rows, 64]}, {"w": (64, 96)})

    def records(result):
        return ranked_records(result.database, result._workload.tasks[0].mod)

    old = settings_of(records(tune(dense(48), tmp_path, 8))[0].trace)
    seeds = [settings_of(record.trace) for record in records(tune(dense(96), tmp_path))]
    assert len(seeds) in (2, 3)  # the default schedule is stored again if it wins its last timing
    assert any(all(x[k] == old[k] for k in ("unroll", "copy")) for x in seeds)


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
