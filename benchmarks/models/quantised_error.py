"""How far whole quantised models are from their reference, on inputs that no check has seen."""

from __future__ import annotations

import argparse
import tempfile

import numpy as np

import tvm_droplet
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import model_file, shapes_of
from tvm_droplet.verify.inputs import draw_inputs

MODELS = "resnet50,qdq", "mobilenetv2,qdq", "minilm,dynamic"
_FIRST_SEED = 1000  # the check's is 0


def measure(name: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"shapes": shapes_of(name), "trials": 0, "work_dir": folder, "progress": False}
        result = tvm_droplet.tune(model_file(name), **options)
        result.export(f"{folder}/model.so")
        library, model = tvm_droplet.load(f"{folder}/model.so"), result._workload.model
    errors = []
    for seed in range(_FIRST_SEED, _FIRST_SEED + count):
        inputs = draw_inputs(model.inputs, {}, seed=seed)
        ours, right = library.run(inputs)[0], model.run(inputs)[0]
        errors.append(np.abs(ours - right).max() / np.abs(right).max())
    row(name, f"{np.median(errors):.1%}", f"{max(errors):.1%}", len(result.unchecked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--inputs", type=int, default=30)
    options = parser.parse_args()
    header("largest error over the largest output", "median", "worst", "dropped probes")
    for name in options.models:
        measure(name, options.inputs)


if __name__ == "__main__":
    main()
