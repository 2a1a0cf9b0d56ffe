"""One tuner's run on one kernel, in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tvm

from benchmarks.common.kept import ROOT, RUNS, THREADS, KeptRun, checkout_of
from benchmarks.kernels.suite import KERNELS
from tvm_droplet.cache.folder import VARIABLE
from tvm_droplet.zoo.kernels import make_kernel

_SCRIPT = Path(__file__).with_name("tuners.py")


def kernel_file(kernel: str) -> Path:
    """Stored once, so that every tuner and release gets the very same function."""
    path = RUNS / kernel / "kernel.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        func = KERNELS[kernel]() if kernel in KERNELS else make_kernel(kernel)
        path.write_text(tvm.ir.save_json(func))
    return path


@dataclass(frozen=True)
class TuningRun(KeptRun):
    kernel: str
    tuner: str
    seed: int
    commit: str = ""  # of the package that runs, if it is not this checkout
    cache: Path | None = None  # by default it has none

    @property
    def folder(self) -> Path:
        return RUNS / self.kernel / f"{self.commit}{self.tuner},seed={self.seed}"

    @property
    def is_finished(self) -> bool:
        """Whether its kernels are compiled with the steps that `tune()` adds to TVM's."""
        return self.tuner.startswith("tune")

    def ensure(self, secs: float | None = None) -> TuningRun:
        """Run it unless it is done."""
        if self.is_done:
            return self
        self._begin()
        arguments = [self.tuner, kernel_file(self.kernel), self.folder, self.seed, secs]
        package = checkout_of(self.commit) if self.commit else ROOT
        environment = {"TVM_NUM_THREADS": str(THREADS), "PYTHONPATH": str(package)}
        environment |= {VARIABLE: str(self.cache)} if self.cache else {}
        start = time.time()
        with (self.folder / "output.log").open("w") as log:
            subprocess.run(
                [sys.executable, _SCRIPT, *(str(a) for a in arguments if a is not None)],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                check=True,
            )
        self._end({"start": start, "wall_secs": time.time() - start})
        return self
