"""A MetaSchedule builder whose workers stay alive between batches."""

import contextlib
import math
import shutil
import statistics
import time
from collections import deque
from functools import cache
from pathlib import Path

from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.builder import BuilderInput, BuilderResult, PyBuilder
from tvm.target import Target

from ..errors import require_count, require_seconds
from ..runtime.cores import usable_cores
from ..targets.host import available_memory
from ..targets.linker import find_linker
from .compiler import Compiler, needs_intrinsics
from .errors import MeasureError, OutOfTime, WorkerError
from .process.workers import Worker, WorkerPool, first_done

_IMPORT_SECS = 300.0  # once for a worker, and no part of a candidate's time
_FEWEST_BUILDS, _PATIENCE, _LEAST_PATIENCE_SECS = 8, 10, 1.5


class _WarmBuilder(PyBuilder):
    def __init__(
        self,
        *,
        max_workers: int | None = None,
        timeout_sec: float = 15.0,
        memory_limit: int | None = None,
        cc: str | None = None,
    ) -> None:
        self._size = require_count("max_workers", max_workers) or usable_cores()
        self._timeout = require_seconds("timeout_sec", timeout_sec)
        self._memory_limit = require_count("memory_limit", memory_limit) or max(
            available_memory() // (self._size + 1), 1 << 30
        )
        self.cc = cc
        self.finishing = False  # only for records that this package will compile, too
        find_linker(cc)
        self._linker_for = cache(lambda target: find_linker(cc, Target(target)))
        self._pool = WorkerPool()
        self._workers: list[Worker] = []
        self.deadline = math.inf
        self.is_impatient = False  # whether a build must also keep near the usual time
        self._build_secs: deque[float] = deque(maxlen=32)
        self.busy_secs = 0.0
        self.cut_off = BuilderResult(None, str(OutOfTime()))  # for what the deadline leaves unbuilt

    def build(self, build_inputs: list[BuilderInput]) -> list[BuilderResult]:
        while len(self._workers) < min(self._size, len(build_inputs)):
            self._workers.append(self._pool.worker(Compiler, self._memory_limit))
        start = time.monotonic()
        try:
            results = self._build_all(build_inputs)
        except BaseException:
            self.close()
            raise
        self.busy_secs += time.monotonic() - start
        return results

    def close(self) -> None:
        """End the workers and delete their files. A later batch starts new ones."""
        self._pool.close()
        self._workers = []

    def _build_all(self, build_inputs: list[BuilderInput]) -> list[BuilderResult]:
        results = [self.cut_off] * len(build_inputs)
        waiting = deque(enumerate(build_inputs))
        busy: dict[Worker, tuple[int, Path, float]] = {}
        while True:
            for worker in self._workers:
                if waiting and worker not in busy and time.monotonic() < self.deadline:
                    position, job = waiting.popleft()
                    busy[worker] = position, self._submit(worker, job), time.monotonic()
            if not busy:
                return results
            worker = first_done(list(busy))
            position, folder, start = busy.pop(worker)
            self._build_secs.append(time.monotonic() - start)
            try:
                results[position] = BuilderResult(worker.result(), None)
            except (WorkerError, OutOfTime) as error:
                if isinstance(error, WorkerError):
                    results[position] = BuilderResult(None, f"build failed: {error}")
                shutil.rmtree(folder, ignore_errors=True)
            worker.recycle_if_grown()

    def _submit(self, worker: Worker, job: BuilderInput) -> Path:
        folder = self._pool.new_folder()  # MetaSchedule deletes an artifact's whole folder
        target = str(job.target)
        if job.target.kind.name == "cuda" and needs_intrinsics(job.mod):
            with contextlib.suppress(MeasureError):  # the build will meet the same, and report it
                worker.call("import_intrinsics", timeout=_IMPORT_SECS, deadline=self.deadline)
        arguments = job.mod, target, folder, self._linker_for(target), self.finishing
        worker.submit("build", *arguments, timeout=self._patience(), deadline=self.deadline)
        return folder

    def _patience(self) -> float:
        """One slow build keeps every other core waiting for its batch."""
        if not self.is_impatient or len(self._build_secs) < _FEWEST_BUILDS:
            return self._timeout
        usual = statistics.median(self._build_secs)
        return min(self._timeout, round(max(_PATIENCE * usual, _LEAST_PATIENCE_SECS), 1))


class WarmBuilder(derived_object(_WarmBuilder)):  # type: ignore[misc]
    """Build candidates into shared libraries, in workers that outlive the batch.

    A candidate that crashes its worker, compiles for too long or takes too much memory fails
    alone. Use it as a context manager, or call ``close()``.

    Parameters
    ----------
    max_workers : int, optional
        By default one for each core that the process may use.
    timeout_sec : float
        How long one candidate may compile.
    memory_limit : int, optional
        The bytes that one worker may take. By default its share of the free memory.
    cc : str, optional
        The C compiler that links them. A target of another architecture needs a cross-compiler.
    """

    def __enter__(self) -> "WarmBuilder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
