"""A model's two libraries in turns with PyTorch, which runs in another interpreter."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np

import tvm_droplet
from benchmarks.common.kept import THREADS, KeptRun
from benchmarks.models.libraries import model_file
from benchmarks.paper.model_pair import OURS, STRATEGIES, ModelPair
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.inputs import draw_inputs

FORMS = "eager", "compiled"
_IN_PYTORCH = "benchmarks.paper.in_pytorch"
_ROUNDS, _BLOCK_SECS, _PAUSE_SECS = 8, 0.2, 0.2


@dataclass(frozen=True)
class BesidePyTorch(KeptRun):
    """Its facts are the seconds of one call, by strategy and by PyTorch's form."""

    pair: ModelPair

    @property
    def folder(self) -> Path:
        return self.pair.folder / "pytorch"

    @property
    def version(self) -> str:
        return (self.folder / "version.txt").read_text().strip()

    def ensure(self, python: str) -> BesidePyTorch:
        if self.is_done:
            return self
        self._begin()
        (signature,) = read_metadata(self.pair.library(OURS)).functions
        inputs = draw_inputs(signature.inputs, {})
        calls = {
            name: partial(tvm_droplet.load(self.pair.library(name)).run, inputs)
            for name in STRATEGIES
        }
        (image,), (scores,) = inputs.values(), calls[OURS]()
        np.savez(example := self.folder / "example.npz", image=image, scores=scores)
        file, errors = model_file(self.pair.model), self.folder / "errors.log"
        command = [python, "-m", _IN_PYTORCH, file, example, str(THREADS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with errors.open("w") as log, subprocess.Popen(command, stderr=log, **pipes) as torch:

            def answer() -> str:
                if not (line := torch.stdout.readline()):
                    raise subprocess.SubprocessError(f"PyTorch failed: see {errors}")
                return line

            def ask(form: str) -> float:
                print(form, file=torch.stdin, flush=True)
                return float(answer())

            (self.folder / "version.txt").write_text(answer())
            samplers = {name: partial(timeit, call, number=1) for name, call in calls.items()}
            secs = _with_pauses(samplers | {form: partial(ask, form) for form in FORMS})
        self._end(secs)
        return self


def _with_pauses(samplers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """`in_turns` cannot see whether the threads of another process still spin."""
    blocks: dict[str, list[float]] = {name: [] for name in samplers}
    for name in [*samplers] * _ROUNDS:
        time.sleep(_PAUSE_SECS)
        blocks[name] += in_turns({name: samplers[name]}, 1, _BLOCK_SECS).values()
    return {name: statistics.median(secs) for name, secs in blocks.items()}
