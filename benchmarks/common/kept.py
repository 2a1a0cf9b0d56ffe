"""Finished tuning runs, kept for this machine so that the benchmarks resume."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path

import tvm_droplet

ROOT = Path(__file__).parents[2]
TARGET = tvm_droplet.host_target()
THREADS = int(TARGET.attrs["num-cores"])
RUNS = ROOT / "benchmarks" / "runs" / f"{TARGET.attrs['mcpu']}-{THREADS}"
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
        print(f"running {self.folder.relative_to(RUNS.parent)}", file=sys.stderr, flush=True)
        if not resume:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _end(self, facts: dict[str, float]) -> None:
        (self.folder / DONE).write_text(json.dumps(facts))


def checkout_of(commit: str) -> Path:
    folder = RUNS.parent / commit
    if not folder.exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def forget(parent: Path, *patterns: str) -> None:
    for pattern in patterns:
        for folder in list(parent.glob(pattern)):
            shutil.rmtree(folder)
