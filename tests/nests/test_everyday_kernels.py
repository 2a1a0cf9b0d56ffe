"""Kernels as people write them are tuned, and their libraries give NumPy's results."""

import shutil
from pathlib import Path

import everyday_kernels as kernels
import numpy as np
import pytest
import tvm
from tvm import te
from tvm.script import tirx as T

import tvm_droplet
from tvm_droplet.compiler.build import as_workload, compile_module
from tvm_droplet.cpu.cpu import Cpu
from tvm_droplet.frontend.as_written import tunable
from tvm_droplet.loops.by_rule import block_by_block
from tvm_droplet.loops.nests.arrangement import Arrangement
from tvm_droplet.loops.nests.notes import noted, with_planned_loops
from tvm_droplet.loops.nests.options import options_of
from tvm_droplet.loops.nests.stages import Nest, Ordered
from tvm_droplet.measure import crowding
from tvm_droplet.report.page import write_report
from tvm_droplet.runtime.host import architecture
from tvm_droplet.search.nests import NestSketch
from tvm_droplet.verify.unscheduled import UnscheduledKernel
from tvm_droplet.workdir.kernels import FILE_NAME
from tvm_droplet.workdir.trial_log import read_trials

pytestmark = pytest.mark.usefixtures("warm_workers")
CPU = Cpu(256, 16, 4, launch_cycles=10)


def tune(func, folder, trials, **options):
    return tvm_droplet.tune(func, work_dir=folder, trials=trials, progress=False, **options)


def assert_as_numpy(path, reference):
    library, rng = tvm_droplet.load(path), np.random.default_rng(1)
    inputs = [
        kernels.STARTS if x.name == "starts" else rng.normal(size=x.shape)
        for x in library.get_inputs()
    ]
    np.testing.assert_allclose(library(*inputs), reference(*inputs), atol=1e-11)


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_it_is_tuned_and_right(name, tmp_path, caplog):
    func, reference = kernels.KERNELS[name]
    result = tune(
        func, tmp_path, 3, inputs={"starts": kernels.STARTS} if "sparse" in name else None
    )
    assert (result.trials, result.failed_trials) == (3, 0)
    # Another test may well be crowding the cores.
    assert all(record.name == crowding.logger.name for record in caplog.records)
    result.export(tmp_path / "kernel.so")
    assert_as_numpy(tmp_path / "kernel.so", reference)


def test_plain_loops_deploy_and_a_scalar_is_a_plain_number(tmp_path):
    library, *_ = tune(kernels.lower_update, tmp_path, 0).deploy(tmp_path / "lower")
    assert_as_numpy(library, kernels.KERNELS["a triangle, in place"][1])
    tune(kernels.scaled_update, tmp_path, 0).export(tmp_path / "update.so")
    ones = np.ones(kernels.N)
    assert (tvm_droplet.load(tmp_path / "update.so")(2.5, ones, ones) == 3.5).all()


def test_the_order_follows_from_reads_and_writes_and_not_from_labels():
    (scan,) = options_of(Nest.of(kernels.running_sums), CPU)
    assert [scan.rules.is_independent(loop) for loop in range(2)] == [True, False]
    assert not scan.rules.allows(Arrangement((0, 1), (1, 4), lanes=1))
    assert scan.rules.allows(Arrangement((0, 1), (4, 1), lanes=0, is_shared=True))
    (time,) = Nest.of(kernels.smoothing).parts
    assert isinstance(time, Ordered) and time.carries and len(time.parts) == 2


def test_the_steps_on_either_side_of_a_pivot_are_vectorised():
    before, _, after = options_of(Nest.of(kernels.less_the_diagonal), CPU)
    assert before.default.lanes == after.default.lanes == 1


def test_a_sum_in_a_scalar_does_not_tie_the_loops_together():
    _, sums, _ = options_of(Nest.of(kernels.plain_product), CPU)
    plan = sums.default
    assert plan.is_shared and plan.lanes == 1 and plan.tile[0] > 1 and sums.rules.kept(plan)[1]


def test_a_stored_plan_that_breaks_a_dependence_is_not_compiled():
    wrong = (Arrangement((1, 0), (1, 1), is_shared=True),)
    with pytest.raises(ValueError, match="does not keep the order"):
        with_planned_loops(
            noted(as_workload(tunable(kernels.running_sums)), wrong, CPU).mod["main"]
        )


def test_a_triangle_inside_a_loop_from_one_is_right_although_tvm_gets_it_wrong(target):
    @T.prim_func(s_tir=True)
    def upper(A: T.Buffer((6, 6), "float32")):
        for i in range(1, 6):
            for j in range(i, 6):
                A[i, j] = T.float32(1)

    expected, zeros = np.triu(np.ones((6, 6))) * (np.arange(6) > 0)[:, None], np.zeros((6, 6), "f")
    kernel = UnscheduledKernel(as_workload(upper))
    np.testing.assert_array_equal(kernel.run({"A": zeros})[0], expected)
    kernel.module = compile_module(as_workload(upper), target)
    np.testing.assert_array_equal(kernel.run({"A": zeros})[0], expected)


def test_where_nothing_can_be_searched_one_sentence_says_why(tmp_path, caplog):
    tune(kernels.halving, tmp_path, 4).export(tmp_path / "kernel.so")
    assert any("its block 'halve' has a while loop" in line for line in caplog.messages)
    assert (tvm_droplet.load(tmp_path / "kernel.so")(np.full(kernels.N, 6.0)) == 0.75).all()


def test_where_every_trial_fails_the_default_is_kept(tmp_path, caplog, monkeypatch):
    wrong = (Arrangement((1, 0), (1, 1), is_shared=True),)
    monkeypatch.setattr(NestSketch, "replay", lambda own, *_: noted(own._mod, wrong, own._cpu))
    result = tune(kernels.running_sums, tmp_path, 2)
    assert "trials failed" in caplog.text and result.tasks[0].verified
    result.export(tmp_path / "kernel.so")


@pytest.mark.parametrize("inverse", [te.rsqrt, te.erf, te.asinh])
def test_a_models_rule_takes_no_vector_that_tvm_would_miscompile(inverse, target):
    func = kernels.of_te(lambda x: kernels.pulls(x, inverse), kernels.ROW, dtype="float32")
    kernel = UnscheduledKernel(as_workload(func))
    reference = kernel.reference({})
    kernel.module = tvm.tirx.build(block_by_block(func, Cpu.of(target)).mod, target)
    assert not reference.mismatch(kernel.run(reference.inputs))


def test_the_report_tells_the_kernel_its_plan_and_its_figures(tmp_path):
    result = tune(kernels.lower_update.with_attr("global_symbol", "main"), tmp_path, 8)
    page = write_report(tmp_path).read_text()
    for text in "<h1>C from A</h1>", "A: 43x43 float64", "thread(s)", "verified", "limit in":
        assert text in page
    assert f"{result.gain_over_untuned:.2f}x over the untuned library" in page
    assert "its loops nest as" in page and "C[i, j] = C[i, j] + A[i, k] * A[j, k]" in page
    instants = [trial.instant for _, trial in read_trials(tmp_path)]
    dots = result.plot().axes[0].collections[-1].get_offsets()[:, 0]
    assert len(set(dots)) == len(set(instants)) >= 8


@pytest.mark.skipif(architecture() != "x86_64", reason="the fixture was tuned for x86-64")
def test_a_stored_directory_with_such_plans_opens(tmp_path):
    from fixtures.make_nest_directory import OPTIONS, lower_product

    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "kernels-1", tmp_path / "run")
    assert "x over the untuned library" in write_report(folder).read_text()
    result = tune(lower_product, folder, 0, **OPTIONS)
    assert result.tasks[0].trials == 6 and result.tasks[0].verified
    result.export(tmp_path / "kernel.so")
    assert_as_numpy(tmp_path / "kernel.so", lambda A, C: C + np.tril(A @ A.T))
    (folder / FILE_NAME).write_text('{"format_version": 2}')
    with pytest.raises(tvm_droplet.InputError, match="format version 2"):
        tune(lower_product, folder, 0, **OPTIONS)


def untuned(func, folder, **options):
    tune(func, folder, 0, **options).export(folder / "kernel.so")
    return tvm_droplet.load(folder / "kernel.so")


@T.prim_func(s_tir=True)
def back_substitution(U: T.Buffer((9, 9), "float64"), B: T.Buffer((9, 21), "float64")):
    for j in range(21):
        for i in range(8, -1, -1):
            for k in range(i + 1, 9):
                B[i, j] = B[i, j] - U[i, k] * B[k, j]
            B[i, j] = B[i, j] / U[i, i]


def test_a_loop_counts_down_and_an_independent_one_moves_inside_it(tmp_path):
    (rows,) = (nest := Nest.of(tunable(back_substitution))).parts
    assert rows.loop.name == "i"
    assert all(x.stage.loops[x.default.lanes].name == "j" for x in options_of(nest, CPU))
    rng = np.random.default_rng(0)
    U, B = np.triu(rng.normal(size=(9, 9))) + 9 * np.eye(9), rng.normal(size=(9, 21))
    solve = untuned(back_substitution, tmp_path, inputs={"U": U})
    np.testing.assert_allclose(U @ solve(U, B), B, atol=1e-12)


def test_a_scalar_may_bound_a_loop_under_another_name(tmp_path):
    @T.prim_func(s_tir=True)
    def powers(count: T.int32, x: T.Buffer((37,), "float64")):
        last = count - 1
        for i in range(last + 1):
            x[i] = T.pow(x[i] * x[i], T.float64(1.5))

    assert Nest.of(tunable(powers)).stages
    library = untuned(powers, tmp_path, inputs={"count": np.int32(30)})
    np.testing.assert_allclose(library(np.int32(2), np.full(37, 2.0)), [8, 8] + [2] * 35)
