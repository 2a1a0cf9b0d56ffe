"""Ten models against ONNX Runtime and OpenVINO. docs/benchmarks.md has the method.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
from scipy import stats

import tvm_droplet
from benchmarks.common.kept import THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned, model_file
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.measure.openvino import openvino_call
from tvm_droplet.measure.turns import block, in_turns, take_turns
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.allowed_error import error_of
from tvm_droplet.verify.inputs import draw_inputs
from tvm_droplet.workdir.trial_log import read_trials

MODELS = (
    *("resnet18", "resnet50", "squeezenet", "mobilenetv2", "densenet121"),
    *("efficientnet", "convnext", "minilm", "vit_base", "whisper_encoder"),
)
OURS, ORT, OPENVINO = "ours", "ONNX Runtime", "OpenVINO"
AS_IT_COMES = "OpenVINO as it comes"
_FEWEST_ROUNDS, _MOST_ROUNDS, _INTERVAL = 6, 40, 0.03
_BLOCK_SECS, _ALONE_SECS = 0.1, 1.5
_WITHOUT_STEPS = "benchmarks.models.without_steps"
Call = Callable[[], object]


def after_a_minute(model: str) -> Tuned:
    return Tuned(model, "droplet,minutes=1").by_command("--time", "1m")


def after_five(model: str) -> Tuned:
    """It goes on from the first minute, and so pays for reading the model twice."""
    return Tuned(model, "droplet,minutes=5").by_command("--time", "4m", after=after_a_minute(model))


def side(name: str, file: Path, library: Path, *, is_alone: bool = False) -> Call:
    inputs = draw_inputs(read_metadata(library).functions[0].inputs, {})
    if name == ORT:
        return partial(open_session(file, THREADS).run, None, inputs)
    if name == OURS:
        return partial(tvm_droplet.load(library).run, inputs)
    call = openvino_call(file, inputs, THREADS, pins=is_alone, may_round=name == AS_IT_COMES)
    if call is None:
        raise SystemExit("this needs OpenVINO: pip install --no-deps openvino")
    return call


def in_rounds(calls: dict[str, Call], interval: float = _INTERVAL) -> dict[str, list[float]]:
    """Until every side's ratio to the first is known to within the interval."""

    def turn(call: Call) -> float:
        sample = partial(timeit, call, number=1)
        return statistics.median(block(sample, _BLOCK_SECS, own_threads=True))

    def is_settled(secs: dict[str, list[float]]) -> bool:
        first, *others = secs.values()
        return len(first) >= _MOST_ROUNDS or all(ratio(first, x)[1] <= interval for x in others)

    turns = {name: partial(turn, call) for name, call in calls.items()}
    return take_turns(turns, _FEWEST_ROUNDS, is_settled=is_settled)


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """The geometric mean over the rounds, and half of its 95% interval."""
    logs = np.log(ours) - np.log(theirs)
    return float(np.exp(logs.mean())), float(stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs))


def alone(name: str, file: Path, library: Path) -> float:
    command = [sys.executable, "-m", __spec__.name, "--alone", name, str(file), str(library)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def kept(run: Tuned, name: str, measure: Callable[[], dict]) -> dict:
    if not (path := run.folder / f"{name}.json").exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def timings(model: str) -> dict:
    run, file = after_a_minute(model), model_file(model)

    def measure() -> dict:
        calls = {name: side(name, file, run.library) for name in (OURS, ORT, OPENVINO, AS_IT_COMES)}
        return {
            "turns": in_rounds(calls),
            "alone": {name: alone(name, file, run.library) for name in (OURS, ORT, OPENVINO)},
            "error": error_of(calls[AS_IT_COMES](), calls[ORT]()),
        }

    return kept(run, "peers", measure)


def latency(models: list[str]) -> None:
    header(
        *("ms (alone)", "tuned for", "first trial", OURS, ORT, OPENVINO),
        *(f"over {ORT}", "as its summary says", "over the faster", f"{AS_IT_COMES} (error)"),
    )
    ratios = []
    for model in models:
        timed, run = timings(model), after_a_minute(model)
        turns, apart, told = timed["turns"], timed["alone"], run.summary["model"]
        peers = [ratio(turns[OURS], turns[peer]) for peer in (ORT, OPENVINO)]
        theirs = [apart[OURS] / apart[ORT], apart[OURS] / min(apart[ORT], apart[OPENVINO])]
        ratios.append([peers[0][0], max(peers)[0], *theirs])
        first_trial = min(trial.time for _, trial in read_trials(run.folder) if trial)
        row(
            *(model, f"{run.summary['wall_secs']:.0f} s", f"{first_trial:.0f} s"),
            *(f"{1e3 * statistics.median(turns[n]):.3g} ({1e3 * apart[n]:.3g})" for n in apart),
            with_error(*peers[0]),
            with_error(told["secs"] / told["onnxruntime_secs"], told["error"]),
            with_error(*max(peers)),
            f"{1e3 * statistics.median(turns[AS_IT_COMES]):.3g} ({timed['error']:.0e})",
        )
    first, faster, *apart = stats.gmean(ratios)
    means = f"{first:.2f} ({apart[0]:.2f})", "", f"{faster:.2f} ({apart[1]:.2f})"
    row("geometric mean", *[""] * 5, *means, "")


def budgets(models: list[str]) -> None:
    """Less time, and none, against five minutes. The one other model is the list's next."""
    labels = "--trials 0", "after another model", "20 s", "a minute"
    header("latency over that after five minutes", "which took", *labels)
    ratios = []
    for model, other in zip(models, [*models[1:], models[0]], strict=True):
        taught = Tuned(model, f"droplet,after={other}", cache=after_a_minute(other).own_cache)
        runs = [
            Tuned(model, "droplet,trials=0").by_command("--trials", 0),
            taught.by_command("--trials", 0),
            Tuned(model, "droplet,seconds=20").by_command("--time", "20s"),
            after_a_minute(model),
            after_five(model),
        ]
        *others, longest = kept(taught, "budgets", partial(_in_turns, model, runs)).values()
        own = [ratio(secs, longest) for secs in others]
        ratios.append([value for value, _ in own])
        secs = sum(run.summary["wall_secs"] for run in runs[-2:])
        row(model, f"{secs:.0f} s", *(with_error(*pair) for pair in own))
    row("geometric mean", "", *(f"{value:.2f}" for value in stats.gmean(ratios)))


def _in_turns(model: str, runs: list[Tuned]) -> dict[str, list[float]]:
    return in_rounds({run.label: side(OURS, model_file(model), run.library) for run in runs})


def with_error(value: float, error: float) -> str:
    return f"{value:.2f} ± {value * error:.2f}"


def descent(models: list[str]) -> None:
    """The first minute again, with no step of the model's own."""
    header("after a minute", "its steps", "against tasks alone")
    gains = []
    for model in models:
        ours = after_a_minute(model)
        budget = "--time", ours.summary["wall_secs"], "--keep-going"
        plain = Tuned(model, "droplet,tasks alone", program=_WITHOUT_STEPS).by_command(*budget)
        gain, error = ratio(
            *kept(plain, "descent", partial(_in_turns, model, [plain, ours])).values()
        )
        gains.append(gain)
        row(model, ours.summary["model"]["steps"], with_error(gain, error))
    row("geometric mean", "", f"{stats.gmean(gains):.2f}")


def main() -> None:
    figures = {figure.__name__: figure for figure in (latency, budgets, descent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--fresh", action="store_true", help="tune and time again")
    parser.add_argument("--alone", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        call = side(options.alone[0], *map(Path, options.alone[1:]), is_alone=True)
        print(*in_turns({0: partial(timeit, call, number=1)}, 2, _ALONE_SECS / 2).values())
        return
    if options.fresh:
        forget(FOLDER, *(f"{model}/droplet,*" for model in options.models))
    for name in options.figures:
        figures[name](options.models)


if __name__ == "__main__":
    main()
