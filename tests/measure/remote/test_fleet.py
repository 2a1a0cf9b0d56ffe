"""A real tracker and real servers on 127.0.0.1."""

import json
import logging
import re
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tvm
from support import (
    SMALL_MATMUL,
    call,
    doubling,
    make_context,
    measure,
    relax_matmul,
    run_command,
    wait_until,
)
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from benchmarks.common.local_fleet import HOST, LocalFleet
from tvm_droplet import AdaptiveRunner, InputError, TuningError
from tvm_droplet.measure.remote.dispatcher import KILLED_A_SERVER, Dispatcher
from tvm_droplet.targets import rpc
from tvm_droplet.tuner.recorder import Recorder
from tvm_droplet.workdir.trial_log import read_trials
from tvm_droplet.zoo.kernels import make_kernel

TARGET = tvm_droplet.host_target(threads=1)


@pytest.fixture(scope="module")
def fleet(warm_workers):
    with LocalFleet() as started:
        started.add_servers("board", 2)
        started.wait_for("board", 2)
        yield started


@pytest.fixture
def servers(fleet, request):
    """Starts servers that a test may ruin, under a key of its own."""
    key = re.sub(r"\W", "_", request.node.name)

    def start(count, wait=True):
        processes = fleet.add_servers(key, count)
        fleet.wait_for(key, count * wait)
        return processes

    start.address = fleet.address(key)
    return start


def tune(workload, address, folder, **options):
    return tvm_droplet.tune(
        workload, target=TARGET, rpc=address, work_dir=folder, progress=False, **options
    )


def logged(folder):
    return [trial for _, trial in read_trials(folder) if trial.phase != "retiming"]


def test_the_command_tunes_and_checks_its_library_on_the_servers(fleet, tmp_path):
    done = run_command(
        *("tune", SMALL_MATMUL, "--trials", 12, "--target", TARGET, "--json", "-o", "k.so"),
        *("--rpc", f"{HOST}:{fleet.port}", "--rpc-key", "board"),
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    (task,) = json.loads(done.stdout)["tasks"]
    assert (task["trials"], task["verified"], task["speedup"]) == (12, True, None)
    a, b = np.random.default_rng(0).random((2, 32, 32), "float32")
    np.testing.assert_allclose(tvm_droplet.load(tmp_path / "k.so")(a, b), a @ b, rtol=1e-4)


def test_a_model_with_repacked_weights_is_tuned_exported_and_refined(fleet, tmp_path):
    mod, weight = relax_matmul()
    config = ms.runner.RPCConfig(*fleet.address("board"))
    tune(mod, config, tmp_path, trials=6).export(tmp_path / "m.so")
    x = np.ones((8, 16), "float32")
    np.testing.assert_allclose(tvm_droplet.load(tmp_path / "m.so")(x), x @ weight, atol=1e-4)
    tvm_droplet.refine(tmp_path, rpc=config, trials=4, progress=False)
    assert [trial.phase for trial in logged(tmp_path)][6:] == ["descent"] * 4
    fleet.wait_for("board", 2)  # both were given back alive


def test_one_task_is_built_while_another_is_timed(fleet, tmp_path, monkeypatch):
    in_flight, note = [], Recorder._cls.note_batch

    def noting(recorder, *arguments):
        note(recorder, *arguments)
        in_flight.append(len(recorder.in_flight))
        if in_flight[-1] == 2:
            overlapped.set()

    def run_late(dispatcher):
        overlapped.wait(60)  # or a quick server could end each batch before the next is chosen
        return run(dispatcher)

    overlapped, run = threading.Event(), Dispatcher.run
    monkeypatch.setattr(Dispatcher, "run", run_late)
    monkeypatch.setattr(Recorder._cls, "note_batch", noting)
    module = tvm.IRModule({f"m{n}": make_kernel(f"matmul:m={n},k=32,n=32") for n in (16, 32)})
    tune(module, fleet.address("board"), tmp_path, trials=21)
    assert max(in_flight) == 2
    assert len(logged(tmp_path)) == 21
    assert all(trial.raw_secs for trial in logged(tmp_path) if trial.secs)


def test_outputs_are_checked_there_over_renewed_sessions(fleet, builder):
    with AdaptiveRunner(rpc=fleet.address("board")) as runner:
        runner.begin_task(make_context(doubling()["main"], TARGET))
        (slow,) = measure(builder, runner, TARGET, [doubling(call("usleep", 20000))])
        sessions = runner._measurer._sessions
        first = set(sessions)
        for stopwatch in first:
            stopwatch.lease_secs = 0.0
        wait_until(lambda: sessions and first.isdisjoint(sessions))
        wrong, right = measure(builder, runner, TARGET, [doubling(factor=2.01), doubling()])
    assert wrong.error_msg.startswith("wrong output")
    assert float(right.run_secs[0]) < float(slow.run_secs[0])


def test_a_server_is_killed_in_mid_run_and_another_joins(servers, fleet, tmp_path, caplog):
    (first,) = servers(1)

    def replace_it():
        wait_until(lambda: logged(tmp_path))
        fleet.kill(first)
        servers(1, wait=False)

    thread = threading.Thread(target=replace_it)
    thread.start()
    with caplog.at_level(logging.WARNING):
        tune(SMALL_MATMUL, servers.address, tmp_path, trials=32)
    thread.join()
    errors = [trial.error for trial in logged(tmp_path)]
    assert len(errors) == 32 and errors.count(KILLED_A_SERVER) <= 1
    assert errors[-8:].count(None) >= 4
    assert "a server was lost" in caplog.text


@pytest.mark.parametrize(("hangs", "count", "lost"), [(False, 3, 2), (True, 2, 1)])
def test_a_kernel_that_kills_or_hangs_spares_the_last_server(
    hangs, count, lost, servers, builder, caplog, hanging
):
    trouble = hanging if hangs else call("raise", 11)
    servers(count)
    with AdaptiveRunner(rpc=servers.address, timeout_sec=30) as runner:
        runner.begin_task(make_context(doubling()["main"], TARGET))
        wait_until(lambda: runner.servers() == count)
        # A hang moves the clock of all calls in flight, so no sound kernel may run beside it.
        beside, later = ([], [doubling()]) if hangs else ([doubling()], [])
        results = measure(builder, runner, TARGET, [doubling(), doubling(trouble), *beside])
        results += measure(builder, runner, TARGET, later)
        assert runner.servers() == 1
    assert [result.error_msg for result in results] == [None, KILLED_A_SERVER, None]
    assert caplog.text.count("a server was lost") == lost


def test_without_servers_the_run_stops_with_what_it_has(servers, fleet, tmp_path, monkeypatch):
    (only,) = servers(1)
    monkeypatch.setattr(rpc, "WAIT_SECS", 2.0)
    killer = threading.Thread(
        target=lambda: (wait_until(lambda: logged(tmp_path)), fleet.kill(only))
    )
    killer.start()
    with pytest.raises(TuningError, match=r"no server .* for 2 s: what was measured is stored"):
        tune(SMALL_MATMUL, servers.address, tmp_path, time_limit=100)
    killer.join()
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) == len(logged(tmp_path)) >= 8
    assert not any("not measured" in (trial.error or "") for trial in logged(tmp_path))


def test_the_manuals_loop_restarts_a_server_that_a_kernel_has_killed(fleet, builder):
    manual = (Path(__file__).parents[3] / "docs" / "targets.md").read_text()
    (loop,) = re.findall(r"```bash\n(while .*?)```", manual, re.DOTALL)
    loop = loop.replace("10.0.0.1:9190", f"{HOST}:{fleet.port}").replace("10.0.0.7", HOST)
    fleet.start(["bash", "-c", loop.replace("python", '"$0"'), sys.executable])
    fleet.wait_for("pi5", 1)
    with AdaptiveRunner(rpc=fleet.address("pi5")) as runner:
        runner.begin_task(make_context(doubling()["main"], TARGET))
        results = measure(builder, runner, TARGET, [doubling(call("raise", 11)), doubling()])
    assert [result.error_msg for result in results] == [KILLED_A_SERVER, None]


def test_an_unknown_key_lists_those_that_there_are(fleet, tmp_path):
    with pytest.raises(InputError, match=r"no server with the key 'bord': its keys are .*board"):
        tune(SMALL_MATMUL, fleet.address("bord"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("listens", [False, True])
def test_a_tracker_that_refuses_or_stays_silent(listens, tmp_path):
    with socket.socket() as port:
        port.bind((HOST, 0))
        if listens:
            port.listen()
        with pytest.raises(InputError, match=f"no RPC tracker answers at {HOST}:"):
            tune(SMALL_MATMUL, (*port.getsockname(), "board"), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a remote run needs the device's target"),
        ({"target": "llvm"}, "needs its cores"),
        ({"target": "cuda"}, "needs its architecture"),
        ({"target": TARGET, "rpc": "board"}, r"rpc must be \(host, port, key\)"),
    ],
)
def test_bad_options(options, message, fleet, tmp_path):
    with pytest.raises(InputError, match=message):
        tvm_droplet.tune(
            SMALL_MATMUL, work_dir=tmp_path, **{"rpc": fleet.address("board"), **options}
        )
