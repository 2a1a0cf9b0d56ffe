"""The figures of a tuned model: whole calls, in turns with the untuned model and the peer."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np

from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered
from ..errors import InputError
from ..experience.belief import Belief
from ..measure.profiling import Timing, profile_of, with_sizes
from ..measure.turns import block, take_turns
from ..workdir.models import Latencies
from ..workdir.profile import Profile
from .model_build import Built

_ROUNDS, _BLOCK_SECS, _BLOCK_CALLS = 6, 0.02, 2
_LONG_CALL_SECS, _ROUNDS_OF_LONG_CALLS = 0.1, 3


class KernelFigures(NamedTuple):
    secs: float  # of one call
    gain: float | None  # over the untuned model's kernel for the same nodes, if that has one


class Figures(NamedTuple):
    latencies: Latencies
    profile: Profile
    kernels: dict[str, KernelFigures]


def figures_secs(call_secs: float) -> float:
    """About what `figures_of` takes, for a model of fixed sizes."""
    return 1.5 + 3 * _rounds_for(call_secs) * (_BLOCK_CALLS + 1) * call_secs


def figures_of(tuned: Built, untuned: Built, threads: int) -> Figures:
    """Both have the same machine code as their libraries would."""
    samplers = {"tuned": tuned.clock.call, "untuned": untuned.clock.call}
    if peer := _peer(tuned.model, threads):
        samplers["peer"] = lambda: (timeit(peer, number=1), np.empty(0))
    turns = {
        side: partial(block, sample, _BLOCK_SECS, _BLOCK_CALLS, own_threads=True)
        for side, sample in samplers.items()
    }
    timings = {
        side: Timing(*(np.array([_medians(own)[part] for own in blocks]) for part in (0, 1)))
        for side, blocks in take_turns(turns, _rounds_for(tuned.clock.secs)).items()
    }
    ours = timings["tuned"]
    secs = float(np.median(ours.calls))
    # By the ratios within the rounds, which a drift leaves alone.
    others = {side: secs * _ratio(timing.calls, ours.calls) for side, timing in timings.items()}
    profile = profile_of(tuned.clock, ours, threads)
    return Figures(
        Latencies(secs, others["untuned"], others.get("peer")),
        with_sizes(profile, tuned.clock.engine, signature_of(tuned.model), 0.05),
        _kernels(tuned, ours, untuned, timings["untuned"]),
    )


def _kernels(
    tuned: Built, ours: Timing, untuned: Built, theirs: Timing
) -> dict[str, KernelFigures]:
    before = {_work(untuned, own): own for own in _launches(untuned).values()}
    figures = {}
    for name, own in _launches(tuned).items():
        secs, gain = ours.kernels[:, own].sum(axis=1), None
        if not secs.all():  # it is in a branch that was not taken
            continue
        if twin := before.get(_work(tuned, own)):
            digests = (
                built.program.kernels[at[0]].digest for built, at in ((tuned, own), (untuned, twin))
            )
            is_same = len(set(digests)) == 1
            gain = 1.0 if is_same else _ratio(theirs.kernels[:, twin].sum(axis=1), secs)
        calls = sum(tuned.clock.kernels[at]["calls"] for at in own if ours.kernels[0, at])
        figures[name] = KernelFigures(float(np.median(secs)) / calls, gain)
    return figures


def _launches(built: Built) -> dict[str, list[int]]:
    by_name = defaultdict(list)
    for number, kernel in enumerate(built.clock.kernels):
        by_name[kernel["name"]].append(number)
    return by_name


def _work(built: Built, launches: list[int]) -> tuple[object, ...]:
    """A step of the model's descent may rename kernels."""
    kernels = [built.clock.kernels[at] for at in launches]
    return tuple((*kernel["nodes"], kernel["other_bytes"]) for kernel in kernels)


def _ratio(theirs: np.ndarray, ours: np.ndarray) -> float:
    return float(np.exp(Belief.from_pairs(list(np.log(theirs / ours))).gain))


def _medians(readings: list[tuple[float, np.ndarray]]) -> tuple[float, np.ndarray]:
    calls, kernels = zip(*readings, strict=True)
    return statistics.median(calls), np.median(kernels, axis=0)


def _rounds_for(call_secs: float) -> int:
    return _ROUNDS if call_secs < _LONG_CALL_SECS else _ROUNDS_OF_LONG_CALLS


def _peer(model: Lowered, threads: int) -> Callable[[], object] | None:
    try:
        run = model.open_peer(threads) if model.open_peer else None
    except InputError:  # its optimiser fails on some models that it runs as they are
        return None
    return partial(run, model.reference.inputs) if run else None
