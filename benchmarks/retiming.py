"""Rebuild schedules, check them and time them in turns, in this process."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any, TypeVar

import tvm
from runs import TARGET, THREADS
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.measure.timing import Timer
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.runtime.tensors import sample_inputs
from tvm_droplet.verify.reference import Reference

K = TypeVar("K", bound=Hashable)

os.environ["TVM_NUM_THREADS"] = str(THREADS)

_BLOCK_SECS = 0.02
_SLEEP_SECS = 0.4  # longer than TVM's and OpenBLAS's threads spin


class Stage:
    """One kernel's tensors, shared by all of its schedules."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.reference = Reference.compute(mod, str(TARGET), {})
        self._tensors = [tvm.runtime.tensor(array) for array in self.reference.arguments]

    def timer(self, scheduled: tvm.IRModule) -> Timer:
        """Built by stock TVM. It raises if the output is wrong."""
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "kernel.so"))
            tvm.tirx.build(scheduled, TARGET).export_library(path)
            timer = Timer(tvm.runtime.load_module(path), self._tensors, tvm.cpu())
        for tensor, array in zip(self._tensors, self.reference.arguments, strict=True):
            tensor.copyfrom(array)
        timer.call()
        if fault := self.reference.judge(
            {i: self._tensors[i].numpy() for i in self.reference.outputs}
        ):
            raise AssertionError(fault)
        return timer


def in_turns(
    samplers: Mapping[K, Callable[[], float]], rounds: int, *, pause: bool = False
) -> dict[K, float]:
    """Median seconds, over blocks that alternate. `pause` is for sides with their own threads."""
    blocks: dict[K, list[float]] = {key: [] for key in samplers}
    for round_number in range(rounds):
        for key in list(samplers)[:: -1 if round_number % 2 else 1]:
            time.sleep(_SLEEP_SECS * pause)
            samplers[key]()  # wakes the threads and warms the cache
            end, samples = time.perf_counter() + _BLOCK_SECS * (10 if pause else 1), []
            while len(samples) < 2 or time.perf_counter() < end:
                samples.append(samplers[key]())
            blocks[key].append(statistics.median(samples))
    return {key: statistics.median(medians) for key, medians in blocks.items()}


def libraries_in_turns(paths: Mapping[K, Path]) -> dict[K, float]:
    """Median seconds of one call, for libraries of the same model."""
    (signature,) = read_metadata(next(iter(paths.values()))).functions
    inputs = sample_inputs(signature.inputs, 0)
    calls = {key: partial(tvm_droplet.load(path).run, inputs) for key, path in paths.items()}
    return in_turns({key: partial(timeit, call, number=1) for key, call in calls.items()}, 60)


def best_schedule(folder: Path, records: int | None = None) -> Any:
    """The winner among a run's first `records` records, by the run's own timings."""
    lines = (folder / "database_tuning_record.json").read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "records.json").write_text("".join(lines[:records]))
        database = ms.database.JSONDatabase(
            str(folder / "database_workload.json"), str(Path(scratch, "records.json"))
        )
    workload = database.get_all_tuning_records()[0].workload
    return database.get_top_k(workload, 1)[0].as_measure_candidate().sch.mod
