"""Model libraries, each tuned and exported by processes of its own, as a user would."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import psutil
import quantising
from runs import DONE, HERE, RUNS, THREADS, KeptRun

from tvm_droplet.zoo.models import MODELS

FOLDER = RUNS / "models"
_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_SHAPES = {"minilm": ("input_ids=1x128",)}
_MEMORY_POLL_SECS = 0.25


def model_file(model: str) -> Path:
    """A name such as `resnet50,qdq` is of a quantised form, or of one whose sizes may vary."""
    name, _, form = model.partition(",")
    if form == "any length":
        return _exported(name, "dynamo,dynamic", " --dynamic")
    if form:
        if not (path := FOLDER / model / f"{name}.onnx").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write = _with_any_batch if form == "any batch" else quantising.write
            write(name, form, model_file, draft := path.with_name("draft.onnx"))
            draft.rename(path)
        return path
    if model == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*_MINILM, local_dir=FOLDER / model))
    if not (path := FOLDER / model / f"{model}.onnx").exists():
        if model not in MODELS:
            return _exported(model, "dynamo")
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(MODELS[model](), draft := path.with_name("draft.onnx"))
        draft.rename(path)
    return path


def shapes_of(model: str) -> dict[str, str]:
    return dict(shape.split("=") for shape in _SHAPES.get(model.partition(",")[0], ()))


def _exported(model: str, kind: str, flags: str = "") -> Path:
    if not (path := HERE / "runs" / "exports" / f"{model},{kind}" / "model.onnx").exists():
        raise SystemExit(f"first run benchmarks/real_models/export.py --models {model}{flags}")
    return path


def _with_any_batch(name: str, _: str, file_of: Callable[[str], Path], path: Path) -> None:
    model = onnx.load(file_of(name))
    del model.graph.value_info[:]
    for value in model.graph.input[0], *model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path)


@dataclass(frozen=True)
class Tuned(KeptRun):
    model: str
    label: str
    watches_memory: bool = False  # which would disturb the timing of trials
    script: str = ""  # that stands in for the command
    shapes: tuple[str, ...] = ()  # in place of the model's usual ones

    @property
    def folder(self) -> Path:
        return FOLDER / self.model / self.label

    @property
    def library(self) -> Path:
        return self.folder / "model.so"

    @property
    def tasks(self) -> list[str]:
        return [task["name"] for task in self.summary["tasks"]]

    @property
    def tuned_tasks(self) -> int:
        return sum(bool(task["secs"]) for task in self.summary["tasks"])

    @property
    def trials(self) -> int:
        return len((self.folder / "database_tuning_record.json").read_bytes().splitlines())

    def by_command(self, *budget: object, after: Tuned | None = None) -> Tuned:
        """Run it unless it is done. With `after`, it starts on a copy of that run's directory."""
        if not self.is_done:
            self._begin()
            if after:
                skipped = shutil.ignore_patterns(DONE, "model.so")
                shutil.copytree(after.folder, self.folder, ignore=skipped, dirs_exist_ok=True)
            self._end(self._command(*budget))
        return self

    def by_metaschedule(self, *arguments: object) -> Tuned:
        """Run it unless it is done. Its time leaves out the export."""
        if not self.is_done:
            self._begin()
            script, file = HERE / "model_tuners.py", model_file(self.model)
            expense = self._run("tuner.log", script, file, self.folder, *arguments)
            self._run("summary.json", script, file, self.folder, "--export")
            self._end(expense)
        return self

    def _command(self, *budget: object) -> dict[str, float]:
        program = [HERE / self.script] if self.script else ["-m", "tvm_droplet"]
        command = [*program, "tune", model_file(self.model), *budget, "--json"]
        command += ["--work-dir", self.folder, "-o", self.library]
        for shape in self.shapes or _SHAPES.get(self.model.partition(",")[0], ()):
            command += ["--shape", shape]
        return self._run("summary.json", *command)

    def _run(self, output: str, *arguments: object) -> dict[str, float]:
        start, peak = time.monotonic(), 0
        with (self.folder / output).open("w") as out, (self.folder / "errors.log").open("a") as log:
            process = psutil.Popen(
                [sys.executable, *map(str, arguments)],
                env={**os.environ, "TVM_NUM_THREADS": str(THREADS)},
                stdout=out,
                stderr=log,
            )
            while self.watches_memory and process.poll() is None:
                peak = max(peak, _resident_bytes(process))
                time.sleep(_MEMORY_POLL_SECS)
        if process.wait():
            raise subprocess.SubprocessError(f"the run failed: see {self.folder / 'errors.log'}")
        return {"wall_secs": time.monotonic() - start, "peak_bytes": peak}

    @property
    def summary(self) -> Any:
        return json.loads((self.folder / "summary.json").read_text())


def _resident_bytes(process: psutil.Process) -> int:
    """With its workers and compilers. Pages that they share count for each."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total
