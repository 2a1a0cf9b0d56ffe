"""The time of every schedule of one kernel that any search has asked for, on one thread."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from benchmarks.common.kept import ROOT
from benchmarks.landscape.stopwatch import LIMIT_SECS, Stopwatch
from tvm_droplet.measure.errors import WorkerError
from tvm_droplet.measure.process.workers import WorkerPool

TARGET = tvm_droplet.host_target(threads=1)
FOLDER = ROOT / "benchmarks" / "runs" / f"{TARGET.attrs['mcpu']}-1" / "landscape"
_YARDSTICK_SECS = 1e-3  # any unit will do, as MetaSchedule only compares times


class Landscape:
    """A schedule is built and timed once, ever. Several processes may share a landscape."""

    def __init__(self, name: str, mod: tvm.IRModule) -> None:
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        self._table = sqlite3.connect(
            FOLDER / name / "timings.db", timeout=600, isolation_level=None
        )
        self._table.execute("PRAGMA synchronous = OFF")
        self._table.execute("CREATE TABLE IF NOT EXISTS t (module TEXT PRIMARY KEY, time, cost)")
        self._mod, self._pool = mod, WorkerPool()
        self._worker = self._pool.worker(Stopwatch, environment={"TVM_NUM_THREADS": "1"})
        self.cost_secs = 0.0  # what all that was asked for took to build, whenever that was

    def time_of(self, mod: tvm.IRModule) -> float | None:
        """In yardsticks, or `None` for a schedule that cannot be built or run in time."""
        key, query = str(tvm_ffi.structural_hash(mod)), "SELECT time, cost FROM t WHERE module = ?"
        if self._table.execute(query, [key]).fetchone() is None:
            (fastest,) = self._table.execute("SELECT MIN(time) FROM t").fetchone()
            timing = self._time(mod, fastest or math.inf)
            self._table.execute("INSERT OR IGNORE INTO t VALUES (?, ?, ?)", [key, *timing])
        time, cost = self._table.execute(query, [key]).fetchone()
        self.cost_secs += cost
        return time

    def time_afresh(self, mod: tvm.IRModule) -> float:
        """For a winner, whose stored time is the luckiest of many."""
        return self._time(mod, fastest=math.inf)[0] or math.inf

    def close(self) -> None:
        self._pool.close()
        self._table.close()

    def _time(self, mod: tvm.IRModule, fastest: float) -> tuple[float | None, float]:
        if not self._worker.is_running:
            self._worker.call("open", self._mod, str(TARGET), timeout=math.inf)
        try:
            return self._worker.call("time", mod, fastest, timeout=math.inf)
        except WorkerError:
            return None, LIMIT_SECS
        finally:
            self._worker.recycle_if_grown()


@derived_object
class StoredBuilder(ms.builder.PyBuilder):
    """What it gives as an artifact's path is the schedule's time, for `StoredRunner`."""

    def __init__(self, landscape: Landscape) -> None:
        self._landscape = landscape

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list:
        times = [self._landscape.time_of(job.mod) for job in build_inputs]
        return [
            ms.builder.BuilderResult(*((repr(time), None) if time else (None, "failed")))
            for time in times
        ]


@derived_object
class StoredRunner(ms.runner.PyRunner):
    """It gives one sample, as TVM's own runner does."""

    def run(self, runner_inputs: Sequence[ms.runner.RunnerInput]) -> list:
        secs = [float(str(job.artifact_path)) * _YARDSTICK_SECS for job in runner_inputs]
        results = [ms.runner.RunnerResult([each], None) for each in secs]
        return [ms.runner.RunnerFuture(lambda: True, lambda r=result: r) for result in results]
