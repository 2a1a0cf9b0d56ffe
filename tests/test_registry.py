"""Our names, among TVM's stock parts."""

import importlib
import inspect

import numpy as np
import psutil
import pytest
import tvm
from support import (
    SMALL_MATMUL,
    ClockRunner,
    NoBuilder,
    add_stale_record,
    random_inputs,
    relax_matmul,
    run_kernel,
)
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet import registry
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.search.plans.sketch import plan_of
from tvm_droplet.targets import compatibility
from tvm_droplet.zoo.kernels import make_kernel

NAMES = [
    (ms.SearchStrategy, "droplet", tvm_droplet.DropletSearch, "evolutionary", "EvolutionarySearch"),
    (ms.TaskScheduler, "dynatune", tvm_droplet.DynaTune, "round-robin", "RoundRobin"),
    (ms.Builder, "warm", tvm_droplet.WarmBuilder, None, None),
    (ms.Runner, "adaptive", tvm_droplet.AdaptiveRunner, None, None),
]


@pytest.mark.parametrize(("base", "name", "ours", "stock_name", "stock"), NAMES)
def test_names_work_through_every_alias_and_are_wrapped_once(base, name, ours, stock_name, stock):
    registry.register()
    module = importlib.import_module(base.__module__)
    for create in (base.create, module.create, importlib.import_module(module.__package__).create):
        assert isinstance(create(name), ours) and isinstance(create(kind=name), base)
        assert stock is None or type(create(stock_name)).__name__ == stock
        with pytest.raises(ValueError, match="nonsense"):
            create("nonsense")
    for wrapper in base.create, ms.TaskScheduler.tune:
        assert not hasattr(wrapper.__wrapped__, "__wrapped__")


def check_tuned(database, kernel, target, trials):
    func = make_kernel(kernel)
    inputs = random_inputs(func)
    assert len(database) == trials
    np.testing.assert_allclose(
        run_kernel(ms.tir_integration.compile_tir(database, func, target).mod, target, *inputs),
        run_kernel(tvm.IRModule({"main": func}), target, *inputs),
        atol=1e-3,
    )


# These two see the fork server start and end, so they come before any test with `warm_workers`.
def test_our_builder_and_runner_serve_a_stock_strategy_and_end_with_the_run(target, tmp_path):
    children = set(psutil.Process().children())
    parts = {"strategy": "replay-trace", "builder": "warm", "runner": "adaptive"}
    database = ms.tune_tir(make_kernel(SMALL_MATMUL), target, str(tmp_path), 4, **parts)
    check_tuned(database, SMALL_MATMUL, target, 4)
    assert set(psutil.Process().children()) <= children


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_named_parts_end_with_a_run_that_raises(error, target, tmp_path):
    @derived_object
    class Raise(ms.measure_callback.PyMeasureCallback):
        def apply(self, *_):
            raise error("stop")

    children = set(psutil.Process().children())
    parts = {"builder": "warm", "runner": "adaptive", "measure_callbacks": [Raise()]}
    with pytest.raises(error) as kept_alive:
        ms.tune_tir(
            make_kernel(SMALL_MATMUL), target, str(tmp_path), 2, strategy="droplet", **parts
        )
    assert kept_alive.traceback and set(psutil.Process().children()) <= children


@pytest.mark.parametrize(
    ("kernel", "trials", "parts"),
    [
        (SMALL_MATMUL, 4, {}),
        (
            "conv2d_relu:channels=8,size=12,filters=8",
            12,
            {"builder": "warm", "num_trials_per_iter": 4},
        ),
        (SMALL_MATMUL, 1, {"runner": "adaptive"}),
    ],
)
@pytest.mark.usefixtures("warm_workers")
def test_tune_tir_gives_a_correct_kernel(kernel, trials, parts, target, tmp_path, quick_children):
    func = make_kernel(kernel)
    if "builder" not in parts:
        stock = ms.builder.LocalBuilder(max_workers=1, timeout_sec=300)  # for a busy machine
        parts = {**parts, "builder": stock}
    database = ms.tune_tir(func, target, str(tmp_path), trials, strategy="droplet", **parts)
    check_tuned(database, kernel, target, trials)


@pytest.mark.parametrize("strategy", ["droplet", "evolutionary"])
@pytest.mark.usefixtures("warm_workers")
def test_the_space_brings_plans_to_any_strategy(strategy, target, tmp_path):
    if strategy == "evolutionary":
        # Its first population only, or luck would decide whether a plan outlives the mutants.
        small = {"population_size": 32, "init_min_unmeasured": 8, "genetic_num_iters": 0}
        strategy = ms.search_strategy.EvolutionarySearch(**small)
    parts = {"builder": "warm", "runner": "adaptive", "task_scheduler": "dynatune"}
    kernel = "dense:m=12,k=32,n=48"
    database = ms.tune_tir(
        make_kernel(kernel), target, str(tmp_path), 8, space="droplet", strategy=strategy, **parts
    )
    assert any(plan_of(record.trace) for record in database.get_all_tuning_records())
    check_tuned(database, kernel, target, 8)


@pytest.mark.parametrize("ours", ["strategy", "space"])
@pytest.mark.parametrize(
    ("length", "message"),
    [(lambda: 0, "'k' is empty"), (lambda: te.var("depth"), "'k' has the symbolic extent depth")],
)
def test_tune_tir_names_a_loop_that_cannot_be_tuned(length, message, ours, target, tmp_path):
    x = te.placeholder((8, depth := length()))
    k = te.reduce_axis((0, depth), "k")
    func = te.create_prim_func([x, te.compute((8,), lambda i: te.sum(x[i, k], k))])
    with pytest.raises(ValueError, match=f"cannot tune main: its loop {message}"):
        ms.tune_tir(func, target, str(tmp_path), 4, **{ours: "droplet"})


@pytest.mark.parametrize("scheduler", ["gradient", "round-robin"])
@pytest.mark.usefixtures("warm_workers")
def test_the_runner_checks_each_task_under_tvms_schedulers(scheduler, target, tmp_path, caplog):
    def schedule(sch):
        """It rounds the wider kernel's input to whole numbers."""
        block = sch.get_sblock("C")
        if sch.get(sch.get_loops(block)[1]).extent == 16:
            sch.unsafe_set_dtype(sch.cache_read(block, 0, "global"), 0, "int8")

    mod = tvm.IRModule({f"f{n}": make_kernel(f"matmul:m=8,k=8,n={n}") for n in (8, 16)})
    database = ms.database.MemoryDatabase()
    add_stale_record(database, as_workload(mod["f8"]), target)
    ms.tune_tir(
        *(mod, target, str(tmp_path), 2),
        database=database,
        max_trials_per_task=1,
        space=ms.space_generator.ScheduleFn(schedule, [], [], {}),
        **{"strategy": "replay-trace", "builder": "warm", "runner": "adaptive"},
        **{"task_scheduler": scheduler, "cost_model": "random", "num_trials_per_iter": 1},
    )
    _stale, right, wrong = sorted(float(x.run_secs[0]) for x in database.get_all_tuning_records())
    assert right < 1 < wrong
    assert "f16 was stored as failed" in caplog.text and "not checked" not in caplog.text


def test_an_instance_reaches_the_descent_in_every_task_of_many(target, tmp_path):
    strategy, phases = tvm_droplet.DropletSearch(), []
    strategy.hooks.on_batch = lambda batch: phases.append(batch.proposals[0].phase)
    mod = tvm.IRModule({f"f{n}": make_kernel(f"matmul:m={n},k=64,n=64") for n in (16, 32, 48, 64)})
    ms.tune_tir(
        *(mod, target, str(tmp_path), 128),
        num_trials_per_iter=8,
        strategy=strategy,
        builder=NoBuilder(),
        runner=ClockRunner(lambda job: 1e-3),
        task_scheduler="round-robin",
        cost_model="none",
        measure_callbacks=[ms.measure_callback.AddToDatabase()],
    )
    assert phases == ["exploration"] * 12 + ["descent"] * 4


@pytest.mark.usefixtures("warm_workers")
def test_all_four_names_in_tune_relax(target, tmp_path):
    mod, weight = relax_matmul()
    mod = tvm.relax.get_pipeline("zero")(mod)
    parts = {"task_scheduler": "dynatune", "builder": "warm", "runner": "adaptive"}
    database = ms.relax_integration.tune_relax(
        mod, {}, target, str(tmp_path), 6, strategy="droplet", **parts
    )
    assert len(database) == 6
    executable = ms.relax_integration.compile_relax(database, mod, target, {})
    x = np.ones((8, 16), "float32")
    output = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x))
    np.testing.assert_allclose(output.numpy(), x @ weight, atol=1e-4)
    stock = {"total_trials": 0, "target": target, "work_dir": str(tmp_path)}
    applied = tvm.relax.get_pipeline("static_shape_tuning", **stock)(relax_matmul()[0])
    assert "tirx.is_scheduled" in applied.script()


def test_the_name_works_in_a_tune_context(target):
    func = make_kernel(SMALL_MATMUL)
    options = {"space_generator": "post-order-apply", "search_strategy": "droplet"}
    context = ms.TuneContext(func, target=target, **options)
    context.pre_tuning(3)
    assert len(context.generate_measure_candidates()) == 3


@pytest.mark.parametrize(
    ("ffi", "refused"), [("0.1.14.post0", False), ("0.1.15.post2", True), ("0.1.16", True)]
)
def test_a_pair_that_crashes_is_refused_with_the_repair(ffi, refused, monkeypatch):
    versions = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": ffi}
    monkeypatch.setattr(compatibility.metadata, "version", versions.get)
    if not refused:
        assert compatibility.check_installation() is None
        return
    with pytest.raises(ImportError, match=rf"^[^\n]*{ffi}; run: pip install [^\n]*$"):
        compatibility.check_installation()


def test_inspecting_the_stack_inside_an_import_does_not_search_all_modules(tmp_path, monkeypatch):
    (tmp_path / "inspecting.py").write_text("import sys; frame = sys._getframe(1)")
    monkeypatch.syspath_prepend(tmp_path)
    frame = importlib.import_module("inspecting").frame
    monkeypatch.setattr(inspect, "getabsfile", None)  # which the search would call
    assert inspect.getmodule(frame, frame.f_code.co_filename) is importlib._bootstrap


def test_inspecting_what_tvmscript_evaluates_does_not_search_all_modules(monkeypatch):
    frame = eval(compile("__import__('sys')._getframe()", "<ast>", "eval"), {})
    searches = []
    monkeypatch.setattr(inspect, "getabsfile", lambda *_: searches.append(1))
    assert inspect.getmodule(frame, "<ast>") is None and not searches
