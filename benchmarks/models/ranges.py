"""One library for a range of sizes, against ONNX Runtime and against libraries for one size.

Runs that are done are kept in benchmarks/runs/, so the same command resumes.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import tvm_droplet
from benchmarks.common.kept import THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned, model_file
from benchmarks.models.peers import ORT, OURS, Call, in_rounds, kept, ratio
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.verify.inputs import draw_inputs

_LENGTHS, _SHORTEST, _LONGEST = 20, 5, 512
_BATCHES = 1, 3, 8, 16
_PROMPT, _TOKENS = [464, 3139, 286, 4881, 318, 257, 1748, 326], 64


def ranged(model: str, time: str, *shapes: str) -> Tuned:
    return Tuned(model, "ranges", shapes=shapes).by_command("--time", time)


def minilm() -> Tuned:
    return ranged("minilm", "5m", "input_ids=1..32x1..512")


def seeded_lengths() -> list[int]:
    """Both ends, and the rest drawn as sentences are: most are short, and a few long."""
    drawn = np.random.default_rng(0).lognormal(np.log(28), 1.1, _LENGTHS - 2).round()
    return sorted([_SHORTEST, *drawn.clip(_SHORTEST, _LONGEST).astype(int).tolist(), _LONGEST])


def inputs_at(library: Path, *sizes: int) -> dict[str, np.ndarray]:
    (signature,) = read_metadata(library).functions
    named = dict(zip((x.name for x in signature.dimensions), sizes, strict=True))
    return draw_inputs(signature.at(named).inputs, {})


def against_onnxruntime(run: Tuned, title: str, points: list[tuple[int, ...]]) -> None:
    library, session = tvm_droplet.load(run.library), open_session(model_file(run.model), THREADS)
    header(f"{title}, tuned for {run.summary['wall_secs']:.0f} s", "ms", ORT, f"over {ORT}")
    ratios = []
    for number, sizes in enumerate(points):
        inputs = inputs_at(run.library, *sizes)
        calls = {OURS: partial(library.run, inputs), ORT: partial(session.run, None, inputs)}
        secs = kept(run, f"point {number}", partial(in_rounds, calls))
        ratios.append(ratio(*secs.values())[0])
        row(sizes[-1], *_cells(secs))
    row("geometric mean (worst)", "", "", f"{stats.gmean(ratios):.2f} ({max(ratios):.2f})")


def lengths() -> None:
    against_onnxruntime(minilm(), "MiniLM's length", [(1, n) for n in seeded_lengths()])


def static() -> None:
    """At a short one of the lengths, a middling one and the longest."""
    run = minilm()
    header("MiniLM's length", "ms", "tuned for it alone", "over that", "size over that one's")
    for length in seeded_lengths()[_LENGTHS // 4 :: _LENGTHS // 4 + 2]:
        fixed = Tuned("minilm", f"ranges,only {length}", shapes=(f"input_ids=1x{length}",))
        fixed.by_command("--time", "1m")
        inputs = inputs_at(run.library, 1, length)
        calls: dict[str, Call] = {
            x.label: partial(tvm_droplet.load(x.library).run, inputs) for x in (run, fixed)
        }
        size = run.library.stat().st_size / fixed.library.stat().st_size
        row(length, *_cells(kept(fixed, "beside", partial(in_rounds, calls))), f"{size:.3f}")


def batches() -> None:
    run = ranged("resnet18,any batch", "2m", "batch=1..16")
    against_onnxruntime(run, "ResNet-18's batch", [(n,) for n in _BATCHES])


def generate(run: Callable[[dict], list], first: dict[str, np.ndarray]) -> list[int]:
    """Greedily, from the inputs of an empty cache. The outputs after the logits are the cache."""
    inputs, tokens = first | {"input_ids": np.array([_PROMPT])}, []
    cache = [name for name in first if name not in ("input_ids", "attention_mask")]
    while len(tokens) < _TOKENS:
        inputs["attention_mask"] = np.ones((1, len(_PROMPT) + len(tokens)), "int64")
        logits, *present = run(inputs)
        tokens.append(int(logits[0, -1].argmax()))
        inputs = {"input_ids": np.array([tokens[-1:]]), **dict(zip(cache, present, strict=True))}
    return tokens


def decoder() -> None:
    shapes = "batch=1", "sequence=1..64", "past=0..959", "total=past+sequence"
    run = ranged("distilgpt2,any length", "2m", *shapes)
    session, first = open_session(model_file(run.model), THREADS), inputs_at(run.library, 1, 0)
    sides = {OURS: tvm_droplet.load(run.library).run, ORT: partial(session.run, None)}
    calls: dict[str, Call] = {name: partial(generate, side, first) for name, side in sides.items()}
    title = f"DistilGPT-2, tuned for {run.summary['wall_secs']:.0f} s"
    header(title, "ms", ORT, f"over {ORT}", "the same tokens")
    secs = kept(run, "generating", partial(in_rounds, calls))
    row(f"{_TOKENS} tokens", *_cells(secs), calls[OURS]() == calls[ORT]())


def _cells(secs: dict[str, list[float]]) -> list[str]:
    value, error = ratio(*secs.values())
    times = (f"{1e3 * statistics.median(own):.3g}" for own in secs.values())
    return [*times, f"{value:.2f} ± {value * error:.2f}"]


def main() -> None:
    figures = {figure.__name__: figure for figure in (lengths, static, batches, decoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument("--fresh", action="store_true", help="tune and time again")
    options = parser.parse_args()
    if options.fresh:
        forget(FOLDER, "*/ranges*")
    for name in options.figures:
        figures[name]()


if __name__ == "__main__":
    main()
