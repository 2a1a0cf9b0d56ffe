"""Applying records, and the check that guards the exported file."""

import copy
import dataclasses

import numpy as np
import pytest
import tvm
from onnx import helper, numpy_helper
from tvm import relax
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from benchmarks.common.plain_layers import without_templates
from tvm_droplet.compiler.build import apply_schedules
from tvm_droplet.errors import InputError, TuningError
from tvm_droplet.graph.relax_graph import call_counts
from tvm_droplet.loops.loop_nest import LoopNest, leaf_blocks
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export


@pytest.fixture(scope="module")
def plain(residual_model):
    """Its weights are packed as each record says, like those of a grouped convolution."""
    return without_templates(residual_model)


@pytest.fixture(scope="module")
def database(plain, target):
    """A record for the second convolution, which repacks its weights in panels of 4 channels."""
    workload = plain.tasks[1].mod
    schedule = Schedule(workload)
    found = next(b for b in leaf_blocks(schedule) if LoopNest(schedule.get(b)).factors)
    name = schedule.get(found).name_hint
    schedule = Schedule(workload)
    _, _, _, channels, *reductions = schedule.get_loops(schedule.get_sblock(name))
    panels, lanes = schedule.split(channels, [None, 4])
    schedule.reorder(panels, *reductions, lanes)
    schedule.enter_postproc()
    assert ms.postproc.RewriteLayout().apply(schedule)
    database = ms.database.MemoryDatabase()
    record = ms.database.TuningRecord(
        schedule.trace, database.commit_workload(workload), [1e-3], target
    )
    database.commit_tuning_record(record)
    return database


def untuned_tasks(workload, database, target):
    _, untuned = apply_schedules(workload.model.mod, database, target)
    return [task.name for task in workload.tasks if task.name in untuned]


def test_records_apply_and_the_other_tasks_get_default_schedules(
    residual_model, plain, database, target, tmp_path, assert_agrees
):
    assert untuned_tasks(plain, database, target) == ["conv2d_add_relu_1", "matmul_1"]
    export(plain, database, TargetMachine(target), tmp_path / "model.so", {})
    assert_agrees(load(tmp_path / "model.so"), residual_model, plain)
    assert [path.name for path in tmp_path.iterdir()] == ["model.so"]


def test_weights_are_repacked_at_compile_time(plain, database, target):
    mod, _ = apply_schedules(plain.model.mod, database, target)
    assert len(call_counts(mod)) == len(call_counts(plain.model.mod))
    assert tuple(mod["conv2d_add_add_relu_1_prepacked"].params[1].shape) == (4, 3, 3, 16, 4)


def test_records_apply_beside_a_kernel_without_blocks(
    residual_model, database, target, tmp_path, assert_agrees
):
    model = copy.deepcopy(residual_model)
    model.graph.initializer.append(numpy_helper.from_array(np.array(1), "axis"))
    model.graph.node.append(helper.make_node("CumSum", ["y", "axis"], ["running"]))
    model.graph.output[0].name = "running"
    workload = without_templates(model)
    assert untuned_tasks(workload, database, target) == ["conv2d_add_relu_1", "matmul_1"]
    export(workload, database, TargetMachine(target), tmp_path / "model.so", {})
    assert_agrees(load(tmp_path / "model.so"), model, workload)


def test_stock_tvm_runs_the_file(residual, target, tmp_path):
    export(residual, None, TargetMachine(target), tmp_path / "model.so", {})
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    reference = residual.model.reference
    output = machine["main"](tvm.runtime.tensor(reference.inputs["image"]))
    np.testing.assert_allclose(output.numpy(), reference.outputs[0], rtol=1e-3)


def test_stock_tvm_gets_several_outputs_and_our_errors(make_model, compile_and_compare, tmp_path):
    nodes = [helper.make_node("Div", ["a", "b"], ["y"]), helper.make_node("Neg", ["a"], ["z"])]
    inputs = dict.fromkeys("ab", ([4], "int32"))
    compile_and_compare(make_model(nodes, inputs, outputs=dict.fromkeys("yz", "int32")))
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    sixes, twos, zeros = (tvm.runtime.tensor(np.full(4, n, "int32")) for n in (6, 2, 0))
    assert [x.numpy()[0] for x in machine["main"](sixes, twos)] == [3, -6]
    with pytest.raises(InputError, match="divided by 0"):
        machine["main"](sixes, zeros)


def test_a_disagreement_on_the_users_inputs_keeps_the_old_file(residual, target, tmp_path):
    def slightly_off(inputs):
        return [output * np.float32(1.01) for output in residual.model.run(inputs)]

    only_opinion = dataclasses.replace(residual.model.reference, run_exactly=None)
    model = dataclasses.replace(residual.model, run=slightly_off, reference=only_opinion)
    workload = dataclasses.replace(residual, model=model)
    path = tmp_path / "model.so"
    path.write_text("old")
    with pytest.raises(TuningError, match=r"was not written.*output 'y' differs"):
        export(workload, None, TargetMachine(target), path, {"image": np.ones((1, 3, 12, 12), "f")})
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("absent/model.so", {}, "not a writable directory"),
        (".", {}, "is a directory"),
        ("model.so", {"image": np.ones(3, "float32")}, "shape 1x3x12x12, not 3"),
    ],
)
def test_bad_options(name, options, reason, residual, target, tmp_path):
    with pytest.raises(InputError, match=reason):
        export(residual, None, TargetMachine(target), tmp_path / name, options)
