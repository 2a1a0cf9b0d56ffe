"""One strategy's run on one kernel's landscape."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import KeptRun
from benchmarks.landscape.store import FOLDER, TARGET, Landscape, StoredBuilder, StoredRunner
from tvm_droplet.compiler.build import as_workload
from tvm_droplet.search.core.strategy import DropletSearch as CoreSearch
from tvm_droplet.zoo.kernels import make_kernel

TRIALS = 256


@dataclass(frozen=True)
class SearchRun(KeptRun):
    kernel: str
    strategy: str  # "core", or a name that MetaSchedule takes
    seed: int
    trials: int = TRIALS
    explore_trials: int | None = None  # of the core

    @property
    def folder(self) -> Path:
        explore = "" if self.explore_trials is None else f",K={self.explore_trials}"
        return (
            FOLDER / self.kernel / f"{self.strategy}{explore},trials={self.trials},seed={self.seed}"
        )

    def ensure(self) -> SearchRun:
        """Run it unless it is done."""
        if self.is_done:
            return self
        self._begin()
        mod, start = as_workload(make_kernel(self.kernel)), time.process_time()
        landscape = Landscape(self.kernel, mod)
        is_core = self.strategy == "core"
        np.random.seed(self.seed)  # the cost model draws from it while it warms up
        try:
            ms.tune_tir(
                *(mod, TARGET, str(self.folder), self.trials),
                strategy=CoreSearch(explore_trials=self.explore_trials)
                if is_core
                else self.strategy,
                builder=StoredBuilder(landscape),
                runner=StoredRunner(),
                # TVM's third callback would delete the artifacts' folders.
                measure_callbacks=[
                    ms.measure_callback.AddToDatabase(),
                    ms.measure_callback.UpdateCostModel(),
                ],
                num_tuning_cores=1,
                seed=self.seed,
            )
        finally:
            landscape.close()
        self._end({"search_secs": time.process_time() - start, "build_secs": landscape.cost_secs})
        return self

    def best_after(self, trials: int | None = None) -> float:
        """The lowest stored time among its first trials."""
        lines = (self.folder / "database_tuning_record.json").read_text().splitlines()
        return min((json.loads(line)[1][1][0] for line in lines[:trials]), default=math.inf)

    def winner(self) -> tvm.IRModule:
        database = ms.database.JSONDatabase(work_dir=str(self.folder))
        workload = database.commit_workload(as_workload(make_kernel(self.kernel)))
        return database.get_top_k(workload, 1)[0].as_measure_candidate().sch.mod
