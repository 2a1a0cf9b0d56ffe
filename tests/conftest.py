import gc
import importlib
import logging
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support import call

import tvm_droplet
from tvm_droplet.cache.folder import MACHINES, VARIABLE
from tvm_droplet.cli import bench, profile
from tvm_droplet.measure.process import workers
from tvm_droplet.measure.process.fork_client import ForkServer
from tvm_droplet.program import objects
from tvm_droplet.runtime import cuda
from tvm_droplet.targets.telemetry import switch_off_telemetry

switch_off_telemetry()  # before the fixtures and the tests import ONNX Runtime
# XGBoost's threads spin while they wait for each other, for seconds if another test has the core.
os.environ.setdefault("OMP_THREAD_LIMIT", "1")
pytest_plugins = ["model_fixtures", "session_fixtures"]

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """One scratch cache for the whole run. Its workers inherit the variable.

    Tests share object files, but not what they learn: a file is in the way of that folder.
    """
    if not hasattr(config, "workerinput"):
        scratch = tempfile.TemporaryDirectory(prefix="droplet-cache-")
        config.add_cleanup(scratch.cleanup)
        os.environ[VARIABLE] = scratch.name
        Path(scratch.name, MACHINES).touch()


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel workers end together.

    The registry's also need a process in which no fork server is running yet.
    """
    first = ["test_registry", "test_tutorials", "test_fleet", "test_tune", "test_interruption"]
    first += ["test_ranged_models", "test_cuda", "test_cuda_stand_in", "test_models"]
    items.sort(key=lambda item: [*first, item.path.stem].index(item.path.stem))


def pytest_collection_finish(session):
    """TVM inspects the whole stack for each tensor intrinsic, and a new thread's is short."""
    if any(item.path.stem == "test_registry" for item in session.items):  # it needs them
        with ThreadPoolExecutor(1) as thread:
            thread.submit(importlib.import_module, "tvm.s_tir.tensor_intrin").result()
    gc.freeze()  # or each full collection walks through all that has been imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := cuda.obstacle()):
        pytest.skip(obstacle)


@pytest.fixture(autouse=True)
def fresh_tvm_logger():
    """`tune_tir` stops its logger's propagation; pytest then adds handlers that TVM chokes on."""
    yield
    logger = logging.getLogger("tvm.s_tir.meta_schedule")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def monkeypatch(monkeypatch):
    """From its first `setattr`, a test neither gets others' compiled kernels nor leaves its own.

    What it patches may be the code that writes them, of which their keys know nothing.
    """
    patch = monkeypatch.setattr

    def patch_without_caches(*arguments, **options):
        patch(objects, "cached", lambda _, compile_it: compile_it())
        patch(objects, "_kept_object", lru_cache(None)(objects._kept_object.__wrapped__))
        patch(*arguments, **options)

    monkeypatch.setattr = patch_without_caches
    return monkeypatch


@pytest.fixture(scope="session")
def target():
    return tvm_droplet.host_target()


@pytest.fixture
def builder(warm_workers):
    with tvm_droplet.WarmBuilder() as warm:
        yield warm


@pytest.fixture(scope="session")
def warm_workers():
    """Spares each later test the two seconds that the fork server takes to start."""
    with ForkServer.lease():
        yield


@pytest.fixture
def quick_children(monkeypatch):
    """For tests whose child processes run TVM's stock tuner or `bench`, which end much sooner."""
    monkeypatch.setenv(
        "PYTHONPATH", str(Path(__file__).parent / "quick_children"), prepend=os.pathsep
    )


@pytest.fixture
def brief_timings(monkeypatch):
    """For tests that look at what `bench` and `profile` print, and not at their figures."""
    monkeypatch.setattr(bench, "compare", partial(bench.compare, duration=0.2))
    monkeypatch.setattr(profile, "profile_library", partial(profile.profile_library, duration=0.2))


@pytest.fixture
def hanging(tmp_path, monkeypatch):
    """A call that never returns. The workers' clock jumps once it has begun.

    So a test can have a timeout that no sound kernel reaches, however busy the machine.
    """
    mark = tmp_path / "hanging"
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 1000 * mark.exists())
    monkeypatch.setattr(workers, "time", clock)
    return lambda: call("pause", call("mkdir", str(mark), 0o700)())()
