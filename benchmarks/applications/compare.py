"""Real programs on ONNX Runtime's session and on ours. docs/benchmarks.md has the method."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from timeit import timeit
from unittest.mock import patch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

import tvm_droplet
from benchmarks.applications.programs import FOLDER, PROGRAMS, Work
from benchmarks.common.tables import header, row
from tvm_droplet.cache.folder import VARIABLE
from tvm_droplet.measure.turns import block, take_turns
from tvm_droplet.parts.agreement import error_between
from tvm_droplet.report import units
from tvm_droplet.session.onnx_runtime import new_session

_ROUNDS, _SECS, _LARGE_ERROR = 11, 8.0, 1e-3


def on_our_session(name: str) -> tuple[Work, list[tvm_droplet.InferenceSession]]:
    """The changed line, in the two forms in which programs write it."""
    import optimum.onnxruntime.modeling

    sessions = []

    def open_session(*arguments: object, **keywords: object) -> tvm_droplet.InferenceSession:
        sessions.append(tvm_droplet.InferenceSession(*arguments, **keywords))
        return sessions[-1]

    with (
        patch.object(onnxruntime, "InferenceSession", open_session),
        patch.object(optimum.onnxruntime.modeling, "InferenceSession", open_session),
    ):
        return PROGRAMS[name](), sessions


def ratio_in_turns(ours: Work, theirs: Work) -> tuple[float, float, str]:
    """Each one's seconds, and their ratio's median and quartiles over the rounds."""

    def turn(work: Work) -> float:
        sample = partial(timeit, work, number=1)
        return statistics.median(block(sample, least=1, own_threads=True))

    readings = take_turns({0: partial(turn, ours), 1: partial(turn, theirs)}, _ROUNDS, _SECS)
    ratios = [a / b for a, b in zip(*readings.values(), strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    first, second = map(statistics.median, readings.values())
    return first, second, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def _with_the_peers_own(name: str, error: float) -> str:
    """Beside a large error, how far ONNX Runtime is from itself without its optimisations."""
    if error < _LARGE_ERROR:
        return f"{error:.0e}"
    usual, options = PROGRAMS[name](), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with patch.object(
        onnxruntime, "InferenceSession", lambda path, **_: new_session(path, options)
    ):
        plain = PROGRAMS[name]()
    return f"{error:.2g} (its own: {error_between(plain(), usual()):.2g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--cache", help="a folder to keep; by default each program compiles anew")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    header("program", "first call", "compiled", "ONNX Runtime", "ours", "ratio", "error")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[VARIABLE] = options.cache or scratch
        for name in options.names or PROGRAMS:
            theirs = PROGRAMS[name]()
            (ours, (session,)), start = on_our_session(name), time.monotonic()
            results = ours()
            first_secs = time.monotonic() - start
            print(session.report(), file=sys.stderr)
            error = error_between(results, theirs())
            our_secs, their_secs, ratio = ratio_in_turns(ours, theirs)
            parts = session.report().count(". tvm_droplet:")
            times = map(units.latency, (their_secs, our_secs))
            row(
                name,
                units.duration(first_secs),
                f"{parts} part(s)",
                *times,
                ratio,
                _with_the_peers_own(name, error),
            )


if __name__ == "__main__":
    main()
