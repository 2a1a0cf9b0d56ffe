"""Quantised models against ONNX Runtime on the same file, and against our own float32 library.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import statistics

from benchmarks.common.kept import forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned, model_file
from benchmarks.models.peers import ORT, OURS, after_five, in_rounds, kept, ratio, side

MODELS = "resnet50,qdq", "mobilenetv2,qdq", "minilm,dynamic", "matmul,4bit", "matmul,4bit_level4"
_FLOATS = "our floats"


def measure(model: str, budget: str) -> None:
    run, file = (
        Tuned(model, f"droplet,time={budget}").by_command("--time", budget),
        model_file(model),
    )
    name = model.partition(",")[0]

    def timings() -> dict:
        floats = {} if name == "matmul" else {_FLOATS: (model_file(name), after_five(name).library)}
        sides = {OURS: (file, run.library), ORT: (file, run.library), **floats}
        return in_rounds({label: side(label, *files) for label, files in sides.items()})

    turns = kept(run, "peers", timings)
    ratios = {label: ratio(turns[OURS], secs) for label, secs in turns.items() if label != OURS}
    cells = {
        label: f"{value:.2f} ± {value * error:.2f}" for label, (value, error) in ratios.items()
    }
    row(
        *(model, f"{run.summary['wall_secs']:.0f} s"),
        *(f"{1e3 * statistics.median(turns[label]):.3g}" for label in (OURS, ORT)),
        *(cells[ORT], cells.get(_FLOATS, "")),
        f"{run.library.stat().st_size / file.stat().st_size:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--time", default="5m", help="of tuning, for each model")
    parser.add_argument("--fresh", action="store_true", help="tune and time again")
    options = parser.parse_args()
    if options.fresh:
        forget(FOLDER, *(f"{model}/droplet,*" for model in options.models))
    header("ms", "tuned for", OURS, ORT, f"over {ORT}", f"over {_FLOATS}", "size over the file's")
    for model in options.models:
        measure(model, options.time)


if __name__ == "__main__":
    main()
