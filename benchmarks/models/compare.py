"""Untuned libraries against those of an earlier commit, which shows what a change has cost.

Without tuning, neither side's speed depends on the luck of a search.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common.kept import ROOT, checkout_of
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import model_file, shapes_of
from benchmarks.models.peers import OURS, in_rounds, ratio, side

MODELS = "resnet18", "mobilenetv2", "minilm"
_INTERVAL = 0.01


def untuned(model: str, checkout: Path, folder: Path) -> Path:
    folder.mkdir()
    library = folder / "model.so"
    command = [sys.executable, "-m", "tvm_droplet", "tune", model_file(model), "--trials", "0"]
    command += ["--work-dir", folder, "-o", library]
    command += [f"--shape={name}={shape}" for name, shape in shapes_of(model).items()]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    return library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", required=True)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    options = parser.parse_args()
    checkouts = {"now": ROOT, "then": checkout_of(options.against)}
    header("ms", *checkouts, "now over then")
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            calls = {
                name: side(OURS, model_file(model), untuned(model, checkout, Path(scratch, name)))
                for name, checkout in checkouts.items()
            }
            secs = in_rounds(calls, _INTERVAL)
        value, error = ratio(*secs.values())
        times = (f"{1e3 * statistics.median(own):.3g}" for own in secs.values())
        row(model, *times, f"{value:.3f} ± {value * error:.3f}")


if __name__ == "__main__":
    main()
