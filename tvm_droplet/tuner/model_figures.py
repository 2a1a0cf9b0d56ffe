"""The figures of a tuned model: whole calls, in turns with the untuned model and the peer."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np

from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered
from ..errors import InputError
from ..experience.belief import Belief
from ..measure.profiling import ASLEEP_SECS, Timing, profile_of, with_sizes
from ..measure.turns import block, take_turns, wait_until_threads_sleep
from ..workdir.models import Latencies
from ..workdir.profile import Profile
from .model_build import Built

_FEWEST_ROUNDS, _SECS, _MOST_ROUNDS = 4, 2.0, 16
_CONFIDENT = 2.0  # standard errors, for about 95%


class KernelFigures(NamedTuple):
    secs: float  # of one call
    gain: float | None  # over the untuned model's kernel for the same nodes, if that has one


class Figures(NamedTuple):
    latencies: Latencies
    error: float  # of the ratios among those, as a share
    profile: Profile
    kernels: dict[str, KernelFigures]


def figures_secs(call_secs: float) -> float:
    """About what `figures_of` takes, for a model of fixed sizes."""
    return 1.5 + max(_SECS, 3 * _FEWEST_ROUNDS * call_secs)


def figures_of(tuned: Built, untuned: Built, threads: int) -> Figures:
    """Both have the same machine code as their libraries would."""
    turns = {"tuned": tuned.clock.turn}
    if untuned.program.kernels != tuned.program.kernels:
        turns["untuned"] = untuned.clock.turn
    if peer := _peer(tuned.model, threads):
        turns["peer"] = partial(_turn_of, peer)
    end = time.monotonic() + _SECS
    readings = take_turns(
        turns,
        _FEWEST_ROUNDS,
        is_settled=lambda so_far: time.monotonic() > end or len(so_far["tuned"]) >= _MOST_ROUNDS,
    )
    timings = {side: Timing.of(x) for side, x in readings.items()}
    ours = timings["tuned"]
    secs = float(np.median(ours.calls))
    # By the ratios within the rounds, which a drift leaves alone.
    gains = {side: _gain(own.calls, ours.calls) for side, own in timings.items() if own is not ours}
    others = {side: secs * math.exp(belief.gain) for side, belief in gains.items()}
    profile = replace(profile_of(tuned.clock, ours, threads), accuracy=tuned.model.accuracy)
    return Figures(
        Latencies(secs, others.get("untuned", secs), others.get("peer")),
        _CONFIDENT * max((belief.error for belief in gains.values()), default=0.0),
        with_sizes(profile, tuned.clock.engine, signature_of(tuned.model), 0.05),
        _kernels(tuned, ours, untuned, timings.get("untuned", ours)),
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
            gain = (
                1.0 if is_same else math.exp(_gain(theirs.kernels[:, twin].sum(axis=1), secs).gain)
            )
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


def _gain(theirs: np.ndarray, ours: np.ndarray) -> Belief:
    return Belief.from_pairs(list(map(float, np.log(theirs / ours))))


def _turn_of(peer: Callable[[], object]) -> tuple[float, np.ndarray]:
    time.sleep(ASLEEP_SECS)
    secs = statistics.median(block(partial(timeit, peer, number=1), least=1))
    wait_until_threads_sleep()
    return secs, np.empty(0)


def _peer(model: Lowered, threads: int) -> Callable[[], object] | None:
    try:
        run = model.open_peer(threads) if model.open_peer else None
    except InputError:  # its optimiser fails on some models that it runs as they are
        return None
    return partial(run, model.reference.inputs) if run else None
