"""Time the kernels of a model inside whole calls."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..runtime.deployed import NativeEngine
from ..runtime.loading import threads_for
from ..runtime.metadata import Signature
from ..runtime.snapshot import snapshot_of
from ..verify.inputs import draw_inputs
from ..workdir.profile import KernelProfile, Profile, SizedCall
from .by_size import pinned, sweeps
from .limits import limits_for
from .turns import block, take_turns

_LONG_CALL_SECS = 0.04  # beside such a call, cold caches cost too little for a warm-up
ASLEEP_SECS = 0.003  # after which another library's threads have stopped spinning


class Timing(NamedTuple):
    """A row for each round."""

    calls: np.ndarray
    kernels: np.ndarray

    @staticmethod
    def of(turns: Sequence[tuple[float, np.ndarray]]) -> "Timing":
        return Timing(*map(np.array, zip(*turns, strict=True)))


class ModelClock:
    def __init__(self, engine: NativeEngine, inputs: list[np.ndarray]) -> None:
        self.engine, self.inputs, self.kernels = engine, inputs, engine.kernels() or []
        self.secs, self.first_secs = self.call()  # the latest call's time, and each kernel's first

    def turn(self) -> tuple[float, np.ndarray]:
        """The medians of a block of calls, or one long call: the whole, and each kernel's part."""
        time.sleep(ASLEEP_SECS)
        readings = block(self.call, least=1) if self.secs < _LONG_CALL_SECS else [self.call()]
        calls, kernels = zip(*readings, strict=True)
        self.secs = float(np.median(calls))
        return self.secs, np.median(kernels, axis=0)

    def call(self) -> tuple[float, np.ndarray]:
        secs = np.zeros(len(self.kernels))
        start = time.perf_counter()
        self.engine.profile(self.inputs, secs)
        return time.perf_counter() - start, secs


def in_rounds(clocks: Sequence[ModelClock], least: int, secs: float) -> list[Timing]:
    """The timing of each model, in turns, for at least so many rounds and seconds."""
    readings = take_turns({side: clock.turn for side, clock in enumerate(clocks)}, least, secs)
    return list(map(Timing.of, readings.values()))


def profile_of(clock: ModelClock, timing: Timing, threads: int) -> Profile:
    """Of the round with the median time, so that the parts add up."""
    middle = np.argsort(timing.calls)[len(timing.calls) // 2]
    typical = np.median(timing.kernels, axis=0)
    typical *= timing.kernels[middle].sum() / (typical.sum() or 1)
    by_name: dict[str, list[dict[str, Any]]] = {}
    for kernel, secs in zip(clock.kernels, typical, strict=True):
        if secs:  # a branch that was not taken has none
            by_name.setdefault(kernel["name"], []).append(kernel | {"secs": secs})
    kernels = [_total(name, launches) for name, launches in by_name.items()]
    limits = limits_for(sum(kernel.weight_bytes for kernel in kernels), threads)
    return Profile(
        float(timing.calls[middle]), threads, limits, sorted(kernels, key=lambda k: -k.secs)
    )


def with_sizes(
    profile: Profile, engine: NativeEngine, signature: Signature, secs: float
) -> Profile:
    """With a sweep along each range, of about so many seconds for each point."""
    calls = []
    for dimension, sizes in sweeps(signature, {}):
        inputs = draw_inputs(signature.at(sizes).inputs, {})
        try:
            clock = ModelClock(engine, list(inputs.values()))
        except InputError:  # sizes that are each in range may be too much for the model together
            continue
        (timing,), by_name = in_rounds([clock], 1, secs), defaultdict[str, float](float)
        for kernel, own in zip(clock.kernels, np.median(timing.kernels, axis=0), strict=True):
            by_name[kernel["name"]] += float(own)
        calls.append(SizedCall(dimension, sizes, float(np.median(timing.calls)), dict(by_name)))
    return replace(profile, sizes=pinned(signature, {}), by_size=calls)


def profile_library(path: Path, *, duration: float = 3.0) -> Profile:
    with snapshot_of(path) as file:
        metadata, threads = file.metadata, threads_for(file.metadata)
        engine = NativeEngine(file, threads) if metadata.prefix else None
    if engine is None or engine.kernels() is None:
        raise InputError(
            f"{path} cannot be profiled: that needs a model for a CPU, as this release exports it"
        )
    (signature,) = metadata.functions
    clock = ModelClock(engine, list(draw_inputs(signature.at().inputs, {}).values()))
    profile = profile_of(clock, in_rounds([clock], 5, duration)[0], threads)
    return with_sizes(
        replace(profile, accuracy=signature.accuracy), engine, signature, duration / 10
    )


def _total(name: str, launches: list[dict[str, Any]]) -> KernelProfile:
    calls = sum(launch["calls"] for launch in launches)
    nodes = list(dict.fromkeys(node for launch in launches for node in launch["nodes"]))
    flop, weights, others = (
        float(sum(launch[key] * launch["calls"] for launch in launches))
        for key in ("flop", "weight_bytes", "other_bytes")
    )
    secs = float(sum(x["secs"] for x in launches))
    kernel = KernelProfile(name, calls, secs, nodes, flop, weights, others)
    return replace(kernel, **launches[0].get("narrowed", {}))
