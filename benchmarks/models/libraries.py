"""Model libraries, each tuned and exported by processes of its own, as a user would."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks.common.kept import DONE, RUNS, THREADS, KeptRun
from benchmarks.models import quantising
from tvm_droplet.cache.folder import VARIABLE
from tvm_droplet.zoo.models import MODELS

FOLDER = RUNS / "models"
EXPORTS = RUNS.parent / "exports"
_EXPORTER = "python -m benchmarks.real_models.export"
_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_SHAPES = {"minilm": ("input_ids=1x128",)}


def model_file(model: str) -> Path:
    """A name such as `resnet50,qdq` is of another form: quantised, trained, or with ranges."""
    name, _, form = model.partition(",")
    if form == "any length":
        return _exported(name, "dynamo,dynamic", " --dynamic")
    if form == "trained":
        return EXPORTS / f"{model},dynamo" / "model.onnx"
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
    if not (path := EXPORTS / f"{model},{kind}" / "model.onnx").exists():
        raise SystemExit(f"first run {_EXPORTER} --models {model}{flags}")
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
    program: str = "tvm_droplet"  # or a module that stands in for the command
    shapes: tuple[str, ...] = ()  # in place of the model's usual ones
    cache: Path | None = None  # to start with a copy of; by default an empty one

    @property
    def folder(self) -> Path:
        return FOLDER / self.model / self.label

    @property
    def file(self) -> Path:
        return model_file(self.model)

    @property
    def library(self) -> Path:
        return self.folder / "model.so"

    @property
    def own_cache(self) -> Path:
        return self.folder / "cache"

    @property
    def tasks(self) -> list[str]:
        return [task["name"] for task in self.summary["tasks"]]

    @property
    def tuned_tasks(self) -> int:
        return sum(bool(task["secs"]) for task in self.summary["tasks"])

    def by_command(self, *budget: object, after: Tuned | None = None) -> Tuned:
        """Run it unless it is done. With `after`, it starts on a copy of that run's directory."""
        if not self.is_done:
            self._begin()
            if after:
                skipped = shutil.ignore_patterns(DONE, "model.so")
                shutil.copytree(after.folder, self.folder, ignore=skipped, dirs_exist_ok=True)
            if self.cache:
                shutil.copytree(self.cache, self.own_cache)
            self._end(self._command(*budget))
        return self

    def _command(self, *budget: object) -> dict[str, float]:
        command = ["-m", self.program, "tune", self.file, *budget, "--json"]
        command += ["--work-dir", self.folder, "-o", self.library]
        for shape in self.shapes or _SHAPES.get(self.model.partition(",")[0], ()):
            command += ["--shape", shape]
        start, errors = time.monotonic(), self.folder / "errors.log"
        with (self.folder / "summary.json").open("w") as out, errors.open("a") as log:
            done = subprocess.run(
                [sys.executable, *map(str, command)],
                env={**os.environ, "TVM_NUM_THREADS": str(THREADS), VARIABLE: str(self.own_cache)},
                stdout=out,
                stderr=log,
            )
        if done.returncode:
            raise subprocess.SubprocessError(f"the run failed: see {errors}")
        return {"wall_secs": time.monotonic() - start}

    @property
    def summary(self) -> dict:
        return json.loads((self.folder / "summary.json").read_text())
