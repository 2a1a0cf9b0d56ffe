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

import tvm
from suite import KERNELS

import tvm_droplet
from tvm_droplet.zoo.kernels import make_kernel

HERE = Path(__file__).parent
TARGET = tvm_droplet.host_target()
THREADS = int(TARGET.attrs["num-cores"])
RUNS = HERE / "runs" / f"{TARGET.attrs['mcpu']}-{THREADS}"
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


def kernel_file(kernel: str) -> Path:
    """Stored once, so that every tuner and release gets the very same function."""
    path = RUNS / kernel / "kernel.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        func = KERNELS[kernel]() if kernel in KERNELS else make_kernel(kernel)
        path.write_text(tvm.ir.save_json(func))
    return path


def _checkout(commit: str) -> Path:
    folder = RUNS.parent / commit
    if not folder.exists():
        subprocess.run(
            ["git", "clone", "--quiet", "--no-checkout", HERE.parent, folder], check=True
        )
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


@dataclass(frozen=True)
class TuningRun(KeptRun):
    kernel: str
    tuner: str
    seed: int
    commit: str = ""  # of the package that runs, if it is not this checkout

    @property
    def folder(self) -> Path:
        return RUNS / self.kernel / f"{self.commit}{self.tuner},seed={self.seed}"

    @property
    def is_finished(self) -> bool:
        """Whether its kernels are compiled with the steps that this `tune()` adds to TVM's."""
        return self.tuner.startswith("tune") and not self.commit

    def ensure(self, secs: float | None = None) -> TuningRun:
        """Run it unless it is done."""
        if self.is_done:
            return self
        self._begin()
        arguments = [self.tuner, kernel_file(self.kernel), self.folder, self.seed, secs]
        package = _checkout(self.commit) if self.commit else HERE.parent
        start = time.time()
        with (self.folder / "output.log").open("w") as log:
            subprocess.run(
                [sys.executable, HERE / "tuners.py", *(str(a) for a in arguments if a is not None)],
                env={**os.environ, "TVM_NUM_THREADS": str(THREADS), "PYTHONPATH": str(package)},
                stdout=log,
                stderr=log,
                check=True,
            )
        self._end({"start": start, "wall_secs": time.time() - start})
        return self
