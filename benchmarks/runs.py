"""Finished tuning runs, kept for this machine so that the benchmarks resume."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from suite import HELD_OUT, KERNELS

import tvm_droplet

HERE = Path(__file__).parent
TARGET = tvm_droplet.host_target()
THREADS = int(TARGET.attrs["num-cores"])
RUNS = HERE / "runs" / f"{TARGET.attrs['mcpu']}-{THREADS}"
SPECS = KERNELS | HELD_OUT


@dataclass(frozen=True)
class TuningRun:
    kernel: str
    tuner: str
    seed: int

    @property
    def folder(self) -> Path:
        return RUNS / self.kernel / f"{self.tuner},seed={self.seed}"

    @property
    def is_done(self) -> bool:
        return (self.folder / "done.json").exists()

    @property
    def wall_secs(self) -> float:
        return json.loads((self.folder / "done.json").read_text())["wall_secs"]

    def ensure(self, *, secs: float | None = None, after: TuningRun | None = None) -> TuningRun:
        """Run it unless it is done. With `after`, it starts on a copy of that run's records."""
        if self.is_done:
            return self
        print(f"running {self.folder.relative_to(RUNS)}", file=sys.stderr, flush=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        for file in after.folder.glob("database_*.json") if after else ():
            shutil.copy(file, self.folder)
        start = time.time()
        arguments = [self.tuner, SPECS[self.kernel], self.folder, self.seed, start, secs]
        with (self.folder / "output.log").open("w") as log:
            subprocess.run(
                [sys.executable, HERE / "tuners.py", *(str(a) for a in arguments if a is not None)],
                env={**os.environ, "TVM_NUM_THREADS": str(THREADS)},
                stdout=log,
                stderr=log,
                check=True,
            )
        done = {"start": start, "wall_secs": time.time() - start}
        (self.folder / "done.json").write_text(json.dumps(done))
        return self
