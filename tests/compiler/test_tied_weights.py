import numpy as np
import pytest
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.compiler.build import apply_schedules
from tvm_droplet.tuner.reading import read_workload

TABLE = np.random.default_rng(0).standard_normal((4099, 128), "float32")


def language_model(make_model, head):
    nodes = [
        node("Abs", ["ids"], ["at"]),
        node("Gather", ["table", "at"], ["a"]),
        node("Tanh", ["a"], ["b"]),
        node("MatMul", ["b", "head"], ["y"]),
    ]
    return make_model(nodes, {"ids": ([1, 24], "int64")}, {"table": TABLE, "head": head})


@pytest.mark.parametrize(("last", "copies"), [(TABLE[-1, -1], 1), (9, 2)])
def test_only_equal_weights_are_stored_once(
    last, copies, make_model, compile_and_compare, tmp_path
):
    head = TABLE.T.copy()
    head[-1, -1] = last
    compile_and_compare(language_model(make_model, head))
    assert (tmp_path / "model.so").stat().st_size // TABLE.nbytes == copies


def test_a_lookup_follows_the_repacking(make_model, target, tmp_path, assert_agrees):
    model = language_model(make_model, TABLE.T)
    workload = read_workload(model, target)
    result = tvm_droplet.tune(workload, trials=8, work_dir=tmp_path, progress=False)
    mod, untuned = apply_schedules(workload.model.mod, result.database, target)
    (matmul,) = {name.name_hint for name in mod.functions} - untuned - {"main"}
    assert tuple(mod[matmul].params[1].shape) != TABLE.T.shape
    result.export(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size // TABLE.nbytes == 1
    assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, workload)
    with pytest.raises(tvm_droplet.InputError, match="outside"):
        tvm_droplet.load(tmp_path / "model.so")(np.full((1, 24), len(TABLE)))
