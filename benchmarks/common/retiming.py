"""Rebuild schedules, check them and time them in turns, in this process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import TypeVar

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from benchmarks.common.kept import TARGET, THREADS
from tvm_droplet.measure.compiler import Compiler
from tvm_droplet.measure.kernel_host import KernelHost, built_kernel
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.search.core.batch import as_candidate
from tvm_droplet.targets.linker import find_linker
from tvm_droplet.verify.inputs import draw_inputs

K = TypeVar("K", bound=Hashable)

os.environ["TVM_NUM_THREADS"] = str(THREADS)


class Stage:
    """One kernel's tensors, shared by all of its schedules."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._host, self._reference = KernelHost(), Path(self._folder.name, "reference")
        self._host.make_reference(mod, str(TARGET), {}, self._reference)

    def sampler(self, schedule: Schedule, *, finishing: bool = False) -> Callable[[], float]:
        """Built by stock TVM, or with the `finishing` of `tune()`. It raises if that is wrong."""
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        path = Compiler().build(schedule.mod, str(TARGET), folder, find_linker(None), finishing)
        kernel = built_kernel(path, as_candidate(schedule).args_info, "cpu", self._reference)
        if fault := self._host.check(kernel, {})[1]:
            raise AssertionError(fault)
        return partial(self._host.sample, kernel, {})


def libraries_in_turns(paths: Mapping[K, Path]) -> dict[K, float]:
    """Median seconds of one call, for libraries of the same model."""
    (signature,) = read_metadata(next(iter(paths.values()))).functions
    inputs = draw_inputs(signature.inputs, {})
    calls = {key: partial(tvm_droplet.load(path).run, inputs) for key, path in paths.items()}
    return in_turns({key: partial(timeit, call, number=1) for key, call in calls.items()}, 60)


def best_schedule(folder: Path) -> Schedule:
    """A run's winner, by its own timings."""
    database = ms.database.JSONDatabase(work_dir=str(folder))
    workload = database.get_all_tuning_records()[0].workload
    return database.get_top_k(workload, 1)[0].as_measure_candidate().sch
