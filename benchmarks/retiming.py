"""Rebuild schedules, check them and time them in turns, in this process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any, TypeVar

import tvm
from runs import TARGET, THREADS
from tvm.s_tir import meta_schedule as ms

import tvm_droplet
from tvm_droplet.measure.timing import Timer
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.inputs import draw_inputs
from tvm_droplet.verify.unscheduled import UnscheduledKernel

K = TypeVar("K", bound=Hashable)

os.environ["TVM_NUM_THREADS"] = str(THREADS)


class Stage:
    """One kernel's tensors, shared by all of its schedules."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.reference = UnscheduledKernel(mod, str(TARGET)).reference({})
        self._tensors = {name: tvm.runtime.tensor(a) for name, a in self.reference.inputs.items()}

    def timer(self, scheduled: tvm.IRModule) -> Timer:
        """Built by stock TVM. It raises if the output is wrong."""
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "kernel.so"))
            tvm.tirx.build(scheduled, TARGET).export_library(path)
            timer = Timer(tvm.runtime.load_module(path), list(self._tensors.values()), tvm.cpu())
        for name, array in self.reference.inputs.items():
            self._tensors[name].copyfrom(array)
        timer.call()
        outputs = [self._tensors[name].numpy() for name in self.reference.output_names]
        if fault := self.reference.mismatch(outputs):
            raise AssertionError(fault)
        return timer


def libraries_in_turns(paths: Mapping[K, Path]) -> dict[K, float]:
    """Median seconds of one call, for libraries of the same model."""
    (signature,) = read_metadata(next(iter(paths.values()))).functions
    inputs = draw_inputs(signature.inputs, {})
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
