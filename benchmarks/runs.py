"""Finished tuning runs, kept for this machine so that the benchmarks resume."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from suite import HELD_OUT, KERNELS

import tvm_droplet

HERE = Path(__file__).parent
TARGET = tvm_droplet.host_target()
THREADS = int(TARGET.attrs["num-cores"])
RUNS = HERE / "runs" / f"{TARGET.attrs['mcpu']}-{THREADS}"
SPECS = KERNELS | HELD_OUT
DONE = "done.json"


class KeptRun(ABC):
    """A run with a folder of its own. Its facts are written last, and mark it as done."""

    @property
    @abstractmethod
    def folder(self) -> Path: ...

    @property
    def is_done(self) -> bool:
        return (self.folder / DONE).exists()

    @property
    def facts(self) -> dict[str, float]:
        return json.loads((self.folder / DONE).read_text())

    @property
    def wall_secs(self) -> float:
        return self.facts["wall_secs"]

    def _begin(self, *, resume: bool = False) -> None:
        print(f"running {self.folder.relative_to(RUNS)}", file=sys.stderr, flush=True)
        if not resume:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _end(self, facts: dict[str, float]) -> None:
        (self.folder / DONE).write_text(json.dumps(facts))


def forget(parent: Path, *patterns: str) -> None:
    for pattern in patterns:
        for folder in list(parent.glob(pattern)):
            shutil.rmtree(folder)


@dataclass(frozen=True)
class TuningRun(KeptRun):
    kernel: str
    tuner: str
    seed: int

    @property
    def folder(self) -> Path:
        return RUNS / self.kernel / f"{self.tuner},seed={self.seed}"

    def ensure(self, *, secs: float | None = None, after: TuningRun | None = None) -> TuningRun:
        """Run it unless it is done. With `after`, it starts on a copy of that run's records."""
        if self.is_done:
            return self
        self._begin()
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
        self._end({"start": start, "wall_secs": time.time() - start})
        return self
