"""A model's layers are tried inside its own calls, many at once."""

import numpy as np
import pytest
from model_fixtures import branch
from onnx.helper import make_node as node

import tvm_droplet
from tvm_droplet.layers.dense import Dense
from tvm_droplet.layers.knob import fixed
from tvm_droplet.search.templates import settings_of
from tvm_droplet.workdir.database import ranked_records
from tvm_droplet.workdir.trial_log import read_trials

pytestmark = pytest.mark.usefixtures("warm_workers")


def chain(make_model, rows):
    nodes = [node("MatMul", [x, f"w{n}"], [y]) for n, (x, y) in enumerate(["xa", "ab", "by"])]
    weights = {"w0": (32, 48), "w1": (48, 64), "w2": (64, 32)}
    return make_model(nodes, {"x": [rows, 32]}, weights)


def tune(model, folder, trials, **options):
    return tvm_droplet.tune(model, work_dir=folder, trials=trials, progress=False, **options)


def best_settings(result):
    records = (ranked_records(result.database, task.mod)[0] for task in result._workload.tasks)
    return [settings_of(record.trace) for record in records]


@pytest.fixture
def slow_unless_copied(monkeypatch):
    """The loops are really run twenty times, so that any clock can tell."""
    write = Dense.write

    def repeatedly(layer, code, settings):
        counter = code.scratch((1,), "int64")
        code.store(counter, [0], code.lane + (1 if settings["copy"] else 20))
        with code.loop(counter[0]):
            code.prefetch(layer.weights, code.lane, is_read_once=False)
            write(layer, code, settings)

    monkeypatch.setattr(Dense, "write", repeatedly)


@pytest.mark.parametrize("shapes", [None, {"n": "1..64"}])
def test_a_gain_reaches_every_layer_and_is_told_as_timed(
    shapes, slow_unless_copied, make_model, tmp_path, assert_agrees
):
    model = chain(make_model, "n" if shapes else 48)
    result = tune(model, tmp_path, 30, shapes=shapes, typical=shapes and {"n": [48]})
    assert [settings["copy"] for settings in best_settings(result)] == [True] * 3
    batches = {}
    for _, trial in read_trials(tmp_path):
        batches.setdefault(trial.time, set()).add(trial.task)
    assert len(list(batches.values())[1]) == 3, "the first rivals of all layers were timed together"
    assert all(3 < task.gain_over_untuned < 40 for task in result.tasks)
    assert result.model.untuned_secs > 2 * result.model.secs
    result.export(tmp_path / "model.so")
    if not shapes:
        assert_agrees(tvm_droplet.load(tmp_path / "model.so"), model, result._workload)


@pytest.mark.parametrize("fault", ["wrong output", "compiling"])
def test_a_rival_that_is_wrong_or_does_not_build_fails_alone(
    fault, make_model, tmp_path, monkeypatch
):
    write, make_knobs = Dense.write, Dense.make_knobs

    def few_knobs(layer):
        return [
            x if x.name in ("unroll", "copy") else fixed(x.name, x.default)
            for x in make_knobs(layer)
        ]

    def faulty(layer, code, settings):
        if (settings["unroll"], settings["copy"]) == (2, False) or layer.depth != 48:
            write(layer, code, settings)
        elif fault == "compiling":
            raise ValueError("planted")
        else:  # it writes nothing, and so is quick, and the arena still has the right values
            code.prefetch(layer.weights, code.lane, is_read_once=False)

    monkeypatch.setattr(Dense, "write", faulty)
    monkeypatch.setattr(Dense, "make_knobs", few_knobs)
    result = tune(chain(make_model, 4), tmp_path, 12)
    failed = [trial for _, trial in read_trials(tmp_path) if trial.error]
    assert failed and all(fault in x.error for x in failed)
    assert len({trial.task for trial in failed}) == 1
    assert best_settings(result)[1]["unroll"] == 2 and not best_settings(result)[1]["copy"]
    result.export(tmp_path / "model.so")


def test_a_resumed_run_tries_nothing_twice(make_model, tmp_path):
    model = chain(make_model, 48)
    results = [tune(model, tmp_path, 7) for _ in range(2)]
    assert [result.trials for result in results] == [7, 7]
    records = results[1].database.get_all_tuning_records()
    assert len({(record.workload, str(record.trace)) for record in records}) == 14


def test_a_layer_that_no_call_reaches_is_tuned_alone(make_model, tmp_path):
    sides = {
        f"{side}_branch": branch(node("MatMul", ["x", name], [name + "x"]), *rest)
        for side, name, rest in [("then", "u", []), ("else", "v", [node("Relu", ["vx"], ["r"])])]
    }
    model = make_model(
        [node("If", ["flag"], ["y"], **sides)],
        {"x": [8, 32], "flag": ([], "bool")},
        {"u": (32, 48), "v": (32, 48)},
    )
    inputs = {"flag": np.array(True), "x": np.ones((8, 32), "float32")}
    assert all(task.secs for task in tune(model, tmp_path, 6, inputs=inputs).tasks)
