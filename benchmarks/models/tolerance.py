"""Ten models with a tolerance, against float32 and OpenVINO. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import stats

import tvm_droplet
from benchmarks.common.kept import RUNS, THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import EXPORTS, FOLDER, Tuned, model_file
from benchmarks.models.peers import MODELS, in_rounds, kept, ratio, with_error
from tvm_droplet.cli.inputs import read_inputs
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.measure.openvino import openvino_call
from tvm_droplet.runtime.tensors import Arrays
from tvm_droplet.verify.allowed_error import error_of

TIGHT, LOOSE = 2e-3, 3e-2
#: Another tolerance goes on from the first run's directory, so each has two minutes in all.
_FIRST, _THEN = "80s", "40s"
_EXAMPLES = RUNS.parent / "examples"
_ONE_ARITHMETIC = "benchmarks.models.one_arithmetic"
_AVX2 = "llvm -mcpu=haswell"
OURS, EXACT, OPENVINO, SINGLE = "ours", "float32", "OpenVINO", "one arithmetic"
Run = Callable[[Arrays], list[np.ndarray]]


def form_of(model: str) -> str:
    return f"{model},trained" if (EXPORTS / f"{model},trained,dynamo").exists() else model


def folder_of(model: str, part: str) -> Path:
    if not (folder := _EXAMPLES / model / part).exists():
        raise SystemExit(f"first run python -m benchmarks.real_models.examples --models {model}")
    return folder


@cache
def references(model: str, part: str) -> list[tuple[Arrays, list[np.ndarray]]]:
    session = open_session(model_file(form_of(model)), THREADS)
    return [(x, session.run(None, x)) for x in read_inputs([str(folder_of(model, part))])]


def worst_error(model: str, part: str, run: Run) -> float:
    return max(error_of(run(feed), expected) for feed, expected in references(model, part))


def openvino(model: str) -> Run:
    sample, _ = references(model, "examples")[0]
    if (call := openvino_call(model_file(form_of(model)), sample, THREADS, may_round=True)) is None:
        raise SystemExit("this needs OpenVINO: pip install --no-deps openvino")
    return call


def tuned(
    model: str, label: str, *options: object, after: Tuned | None = None, **fields: str
) -> Tuned:
    run = Tuned(form_of(model), f"tolerance,{label}", **fields)
    return run.by_command("--inputs", folder_of(model, "examples"), *options, after=after)


def first(model: str) -> Tuned:
    return tuned(model, "tight", "--tolerance", TIGHT, "--time", _FIRST)


def then(model: str, label: str, tolerance: float, **fields: str) -> Tuned:
    options = "--tolerance", tolerance, "--time", _THEN
    return tuned(model, label, *options, after=first(model), **fields)


def compared(model: str, ours: Tuned, others: Mapping[str, Callable[[], Run]]) -> dict:
    """The seconds of each side in each round, and its worst error on the fresh examples."""

    def measure() -> dict:
        runs = {OURS: tvm_droplet.load(ours.library).run} | {k: x() for k, x in others.items()}
        errors = {name: worst_error(model, "fresh", run) for name, run in runs.items()}
        feed, _ = references(model, "fresh")[0]
        return {"errors": errors, "secs": in_rounds({k: partial(x, feed) for k, x in runs.items()})}

    return kept(ours, f"compared,{ours.label}", measure)  # a run that goes on copies the folder


def library(run: Tuned) -> Callable[[], Run]:
    return lambda: tvm_droplet.load(run.library).run


def layers_of(run: Tuned) -> str:
    counts = Counter(x.split()[0] for x in run.summary["accuracy"]["layers"].values())
    return " / ".join(str(counts[name]) for name in ("float32", "int16", "int8"))


def table(
    title: str, models: list[str], peer: str, pair: Callable[[str], tuple[Tuned, dict]]
) -> None:
    header(
        *(title, "tolerance", "float32 / int16 / int8", "ms", "fresh error"),
        *(f"{peer}, ms", "its error", "over it"),
    )
    ratios = []
    for model in models:
        run, timed = pair(model)
        secs, errors = timed["secs"], timed["errors"]
        value, interval = ratio(secs[OURS], secs[peer])
        ratios.append(value)
        sides = [
            (f"{1e3 * statistics.median(secs[x]):.3g}", f"{errors[x]:.1e}") for x in (OURS, peer)
        ]
        tolerance = f"{run.summary['accuracy']['tolerance']:.1e}"
        row(model, tolerance, layers_of(run), *sides[0], *sides[1], with_error(value, interval))
    row("geometric mean", *[""] * 6, f"{stats.gmean(ratios):.2f}")


def tight(model: str) -> tuple[Tuned, dict]:
    ours, exact = first(model), tuned(model, "float32", "--time", "2m")
    return ours, compared(model, ours, {EXACT: library(exact)})


def avx2(model: str) -> tuple[Tuned, dict]:
    options = "--target", _AVX2, "--time", "1m"
    ours = tuned(model, "avx2", "--tolerance", TIGHT, *options)
    return ours, compared(model, ours, {EXACT: library(tuned(model, "avx2,float32", *options))})


def as_openvino(model: str) -> tuple[Tuned, dict]:
    """The tolerance is its worst error on the examples that we tune on."""

    def its_error() -> dict:
        return {"error": worst_error(model, "examples", openvino(model))}

    error = kept(first(model), "openvino", its_error)["error"]
    ours = then(model, "as openvino", error)
    return ours, compared(model, ours, {OPENVINO: partial(openvino, model)})


def descent(model: str) -> tuple[Tuned, dict]:
    ours, single = (
        then(model, "loose", LOOSE),
        then(model, "single", LOOSE, program=_ONE_ARITHMETIC),
    )
    return ours, compared(model, ours, {SINGLE: library(single)})


FIGURES = {
    "tight": (EXACT, tight),
    "openvino": (OPENVINO, as_openvino),
    "descent": (SINGLE, descent),
    "avx2": (EXACT, avx2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--fresh", action="store_true", help="tune and time again")
    options = parser.parse_args()
    if options.fresh:
        forget(FOLDER, *(f"{form_of(model)}/tolerance,*" for model in options.models))
    for name in options.figures:
        table(name, options.models, *FIGURES[name])


if __name__ == "__main__":
    main()
