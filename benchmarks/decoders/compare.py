"""Decoders against onnxruntime-genai, and Whisper against ONNX Runtime, in turns on all cores.

docs/benchmarks.md has the method. Libraries are kept in benchmarks/runs/, so the command resumes.
"""

from __future__ import annotations

import argparse
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import onnx

from benchmarks.common.kept import THREADS, forget
from benchmarks.common.tables import header, row
from benchmarks.decoders import memory
from benchmarks.decoders.files import FILES
from benchmarks.decoders.seeded import write_llama
from benchmarks.decoders.sides import Genai, Ours, our_transcriber, their_transcriber
from benchmarks.models.libraries import FOLDER, Tuned
from benchmarks.models.peers import ratio
from tvm_droplet.measure.limits import bandwidth_reader, peak_flops
from tvm_droplet.measure.turns import take_turns, wait_until_threads_sleep
from tvm_droplet.runtime.deployed import NativeEngine
from tvm_droplet.runtime.metadata import read_metadata
from tvm_droplet.runtime.snapshot import snapshot_of

_LLAMA = "llama-1b,int4"
MODELS = "smollm2,int4", "smollm2,fp32", _LLAMA, "whisper"
_PROMPT, _SHORT, _LONG, _TOKENS = 256, 64, 2048, 16
_BYTES_IN_A_LANE, _ROUNDS = 4, 12
OURS, PEER, LIMIT = "ours", "peer", "limit"


@dataclass(frozen=True)
class Decoder(Tuned):
    name: str = "model"

    @property
    def file(self) -> Path:
        return FILES / self.model / f"{self.name}.onnx"


def tuned(model: str, time: str | None, name: str = "model") -> Decoder:
    """By the bare command, with no flag but the budget."""
    run = Decoder(model, f"decoder,{name},{time or 'untuned'}", name=name)
    if model == _LLAMA and not run.file.exists():
        write_llama(run.file.parent)
    if not run.file.exists():
        raise SystemExit("first run python -m benchmarks.decoders.files")
    return run.by_command(*(("--time", time) if time else ("--trials", 0)))


def cache_bytes(library: Path, length: int) -> int:
    (signature,) = read_metadata(library).functions
    inputs = signature.at({signature.carried.past: length}).inputs
    held = (inputs[link.input] for link in signature.carried.links)
    return sum(math.prod(spec.shape) * spec.numpy_dtype.itemsize for spec in held)


def prompt_flop(run: Decoder) -> float:
    """Of its products with weights, but for the vocabulary's, and of half of all scores."""
    graph = onnx.load(run.file, load_external_data=False).graph
    shapes, flop = {tensor.name: tensor.dims for tensor in graph.initializer}, 0.0
    for node in graph.node:
        settings = {entry.name: entry.i for entry in node.attribute}
        if node.op_type.startswith("MatMul") and "logits" not in node.output:
            weights = (
                settings["K"] * settings["N"] if settings else math.prod(shapes[node.input[1]])
            )
            flop += 2 * _PROMPT * weights / (_BYTES_IN_A_LANE if settings else 1)
        elif node.op_type == "GroupQueryAttention":
            flop += 2 * _PROMPT**2 * settings["num_heads"] * 2 * shapes[node.input[7]][1]
    return flop


def in_rounds(
    turns: Mapping[str, Callable[[], float]], rounds: int = _ROUNDS
) -> dict[str, list[float]]:
    def quietly(turn: Callable[[], float]) -> float:
        wait_until_threads_sleep()
        return turn()

    return take_turns({side: partial(quietly, turn) for side, turn in turns.items()}, rounds)


def report(model: str, what: str, secs: Mapping[str, list[float]]) -> None:
    times = (f"{1e3 * statistics.median(secs[side]):.3g}" for side in (OURS, PEER, LIMIT))
    over_peer, interval = ratio(secs[OURS], secs[PEER])
    share, _ = ratio(secs[LIMIT], secs[OURS])
    row(model, what, *times, f"**{over_peer:.2f}** ± {over_peer * interval:.2f}", f"{share:.0%}")


def compare_decoder(run: Decoder, contexts: tuple[int, ...]) -> None:
    sides = {
        OURS: Ours(run.library),
        PEER: Genai(run.file.parent, max(*contexts, _PROMPT) + 4 * _TOKENS),
    }
    tokens, size = np.random.default_rng(0).integers(3, 30_000, _LONG), run.library.stat().st_size
    for length in contexts:
        read = bandwidth_reader(size + cache_bytes(run.library, length), THREADS)

        def turn(side: Ours | Genai, length: int = length) -> float:
            side.rewind(length)
            return statistics.median(
                [timeit(side.next_token, number=1) for _ in range(_TOKENS)][2:]
            )

        for side in sides.values():
            side.prompt(tokens[:length])
        turns = {name: partial(turn, side) for name, side in sides.items()}
        report(run.model, f"a token after {length:,}", in_rounds(turns | {LIMIT: read}))
    prompts = {name: partial(side.prompt, tokens[:_PROMPT]) for name, side in sides.items()}
    least = prompt_flop(run) / peak_flops(THREADS)
    turns = {name: partial(timeit, prompt, number=1) for name, prompt in prompts.items()}
    report(run.model, f"a prompt of {_PROMPT}", in_rounds(turns | {LIMIT: lambda: least}))


def compare_whisper(time: str) -> list[Decoder]:
    runs = [tuned("whisper", time, name) for name in ("encoder_model", "decoder_model_merged")]
    sides = {
        OURS: our_transcriber(*(run.library for run in runs)),
        PEER: their_transcriber(FILES / "whisper"),
    }
    features = np.load(FILES / "speech.npy")
    ours, theirs = (transcribe(features) for transcribe in sides.values())
    if ours != theirs:
        raise SystemExit(f"the tokens differ: {ours} for {theirs}")
    decoder = runs[1].library
    read = bandwidth_reader(decoder.stat().st_size + cache_bytes(decoder, len(ours) // 2), THREADS)
    with snapshot_of(runs[0].library) as file:
        flop = sum(kernel["flop"] for kernel in NativeEngine(file, None).kernels())
    listening = flop / peak_flops(THREADS)
    turns = {
        name: partial(timeit, partial(call, features), number=1) for name, call in sides.items()
    }
    turns[LIMIT] = lambda: listening + len(ours) * read()
    report("whisper", f"30 s to the same {len(ours)} tokens", in_rounds(turns))
    return runs


def report_costs(runs: list[Decoder]) -> None:
    header("model", "command, s", "library, MB", "caches, MB", "other memory, MB")
    for run in runs:
        size, others = run.library.stat().st_size, ["", ""]
        if run.model != "whisper":
            command = [sys.executable, "-m", memory.__name__, run.library]
            grown = int(subprocess.run(command, check=True, capture_output=True).stdout)
            caches = cache_bytes(run.library, memory.PROMPT + memory.TOKENS)
            others = [f"{caches / 1e6:.0f}", f"{(grown - size - caches) / 1e6:.0f}"]
        row(f"{run.model} {run.name}", f"{run.wall_secs:.0f}", f"{size / 1e6:.0f}", *others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--time", default="90s", help="for each; the Llama is compiled untuned")
    parser.add_argument("--fresh", action="store_true", help="forget the libraries first")
    args = parser.parse_args()
    if args.fresh:
        forget(FOLDER, *(f"{model}/decoder,*" for model in args.models))
    header("model", "what", "ours, ms", "peer, ms", "limit, ms", "over the peer", "of the limit")
    runs = []
    for model in args.models:
        if model == "whisper":
            runs += compare_whisper(args.time)
        else:
            runs.append(tuned(model, None if model == _LLAMA else args.time))
            compare_decoder(runs[-1], (_SHORT,) if model == _LLAMA else (_SHORT, _LONG))
    report_costs(runs)


if __name__ == "__main__":
    main()
