"""The descent on a whole model, and the timing of that model."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np
from tvm.target import Target

from ..compiler.lowering import signature_of
from ..compiler.variants import Lowered, schedule, with_choices
from ..errors import InputError, TuningError
from ..frontend.sized_checks import stretched
from ..graph.choices import Decision, Site, SiteKey
from ..measure.profiling import ModelClock, Timing, in_rounds, profile_of, with_sizes
from ..measure.turns import in_turns
from ..program.models import in_memory
from ..runtime.tensors import Arrays
from ..search.core.descent import Descent
from ..search.whole_model import helpful, without_spikes
from ..shapes.ranges import tuned_sizes
from ..targets.target import threads_of
from ..verify.inputs import draw_inputs
from ..workdir.directory import WorkDirectory
from ..workdir.models import Latencies, ModelRecord, ModelStep

#: What a probe of each kind is expected to save of the kernels that it touches.
_PROMISE = {
    Decision.ALGORITHM: 0.08,
    Decision.MICROKERNEL: 0.05,
    Decision.FUSION: 0.05,
    Decision.THREADS: 0.05,
    Decision.LAYOUT: 0.01,
    Decision.SCHEDULE: 0.01,
}
#: These replace tasks, whose trials would be wasted.
_BEFORE_TASKS = Decision.ALGORITHM, Decision.MICROKERNEL, Decision.FUSION
_NEGLIGIBLE = 0.002  # a saving, as a share of the model's latency
_SHORTEST_SECS = 2e-6
_PVALUE = 0.05
_PROBE, _CONFIRMATION = (5, 0.6), (6, 1.0)  # the fewest rounds and seconds
_Point = frozenset[tuple[SiteKey, str]]


class _Built(NamedTuple):
    model: Lowered
    sites: dict[SiteKey, Site]
    clock: ModelClock


class ModelDescent:
    def __init__(
        self, model: Lowered, target: Target, directory: WorkDirectory, record: ModelRecord
    ) -> None:
        self._target, self._directory, self._record = target, directory, record
        self.spent_secs = self._build_secs = 0.0
        self._untuned = self._build(with_choices(model, {}), is_tuned=False).clock
        self._centre = self._build(with_choices(model, record.chosen))
        self._timing = in_rounds([self._centre.clock], 2, 0.05)[0]

    @property
    def model(self) -> Lowered:
        return self._centre.model

    @property
    def secs(self) -> float:
        return float(np.median(self._timing.calls))

    @property
    def weight_bytes(self) -> int:
        return int(sum(kernel["weight_bytes"] for kernel in self._centre.clock.kernels))

    @property
    def closing_secs(self) -> float:
        """What `measure` will take."""
        ranges = sum(x.most / x.usual for x in self.model.dimensions)
        return self._build_secs + (20 + 4 * ranges) * self.secs + 1

    @property
    def step_secs(self) -> float:
        return 2 * (self._build_secs + max(12 * self.secs, 1))

    def shares(self) -> Counter[str]:
        """Of a call's time, by the kernels' names, for those that are long enough to be timed."""
        shares: Counter[str] = Counter()
        for kernel, secs in zip(self._centre.clock.kernels, self._kernel_secs, strict=True):
            if secs > _SHORTEST_SECS * kernel["calls"]:
                shares[kernel["name"]] += secs / self.secs
        return shares

    def bid(self, *, has_tasks_tuned: bool) -> float:
        """The fall in latency that it expects for each second."""
        return max(self._promises(has_tasks_tuned).values(), default=0.0) / self.step_secs

    def step(self, *, has_tasks_tuned: bool) -> None:
        start, promises = time.monotonic(), self._promises(has_tasks_tuned)
        kind = max(promises, key=promises.__getitem__)
        self._centre = centre = self._build(self.model)  # with the latest records
        descent = Descent(
            frozenset(centre.model.chosen.items()), (1.0, 1.0), partial(self._next, kind), _PVALUE
        )
        for point in descent.ask(1):
            if rival := self._attempt(dict(point)):
                before, after = in_rounds([centre.clock, rival.clock], *_CONFIRMATION)
                ratios = without_spikes(_at_all_sizes(centre, rival, after.calls / before.calls))
                if descent.tell({point: ratios}) and (
                    kind is not Decision.ALGORITHM or _is_right(rival)
                ):
                    self._move(rival, after, 1 / float(np.mean(ratios)))
        self._directory.store_models()
        self.spent_secs += time.monotonic() - start

    def measure(self) -> None:
        """Time the tuned model beside the untuned one and ONNX Runtime, and store that."""
        self._centre = centre = self._build(self.model)
        model, threads = centre.model, threads_of(self._target)
        calls = [partial(clock.engine, clock.inputs, {}) for clock in (centre.clock, self._untuned)]
        calls += _peer(model, threads)
        samplers = {call: partial(timeit, call, number=1) for call in calls}
        rounds = 4 if self.secs < 0.05 else 2
        secs = list(in_turns(samplers, rounds, 0.02, own_threads=True).values())
        self._record.latencies = Latencies(secs[0], secs[1], secs[2] if secs[2:] else None)
        self._timing = in_rounds([centre.clock], 3, 0.1)[0]
        profile = profile_of(centre.clock, self._timing, threads)
        self._record.profile = with_sizes(profile, centre.clock.engine, signature_of(model), 0.05)
        self._directory.store_models()

    @property
    def _kernel_secs(self) -> np.ndarray:
        return np.asarray(np.median(self._timing.kernels, axis=0))

    def _untried(self, kind: Decision) -> dict[SiteKey, str]:
        changes = {}
        for key, site in self._centre.sites.items():
            tried = [site.value, *self._record.tried.get(key, ())]
            if key.decision is kind and (left := [x for x in site.options if x not in tried]):
                changes[key] = left[0]
        return changes

    def _promises(self, has_tasks_tuned: bool) -> dict[Decision, float]:
        promises = {}
        for kind in _PROMISE if has_tasks_tuned else _BEFORE_TASKS:
            nodes = {x for key in self._untried(kind) for x in self._centre.sites[key].origins}
            touched = [not nodes.isdisjoint(own) for own in _nodes(self._centre)]
            promises[kind] = _PROMISE[kind] * float(self._kernel_secs[touched].sum())
        return {kind: secs for kind, secs in promises.items() if secs > _NEGLIGIBLE * self.secs}

    def _next(self, kind: Decision, point: _Point, stride: int) -> Iterator[_Point]:
        """The centre with the changes that a probe has found to help."""
        centre, changes = self._centre, self._untried(kind) if stride == 1 else {}
        for key, option in changes.items():
            tried = self._record.tried.setdefault(key, [centre.sites[key].value])
            tried.append(option)
        if changes and (probe := self._attempt(dict(point) | changes)):
            self._timing, after = in_rounds([centre.clock, probe.clock], *_PROBE)
            origins = {key: centre.sites[key].origins for key in changes}
            times = self._timing.kernels, after.kernels
            if sites := helpful(origins, [_nodes(centre), _nodes(probe)], times):
                yield frozenset((dict(point) | {key: changes[key] for key in sites}).items())

    def _move(self, rival: _Built, timing: Timing, gain: float) -> None:
        moves = [
            f"{key}: {self._centre.sites[key].value} to {value}"
            for key, value in rival.model.chosen.items()
            if key in self._centre.sites and self._centre.sites[key].value != value
        ]
        self._centre, self._timing = rival, timing
        self._record.chosen = dict(rival.model.chosen)
        self._record.steps.append(ModelStep("; ".join(moves), gain))

    def _attempt(self, chosen: dict[SiteKey, str]) -> _Built | None:
        try:
            return self._build(with_choices(self.model, chosen))
        except (TuningError, InputError):  # as a trial that fails
            return None

    def _build(self, model: Lowered, *, is_tuned: bool = True) -> _Built:
        start = time.monotonic()
        _, program, choices = schedule(
            model, self._directory.database if is_tuned else None, self._target
        )
        assert program is not None
        inputs = [spec.checked(model.reference.inputs[spec.name]) for spec in model.inputs]
        clock = ModelClock(in_memory(program, signature_of(model), self._target), inputs)
        self._build_secs = max(0.7 * self._build_secs, time.monotonic() - start)
        return _Built(model, choices.sites, clock)


def _nodes(built: _Built) -> list[list[str]]:
    return [kernel["nodes"] for kernel in built.clock.kernels]


def _at_all_sizes(centre: _Built, rival: _Built, usual: np.ndarray) -> np.ndarray:
    """Each round's ratio of their times. With ranges, it is the mean over the tuned sizes."""
    if not (model := centre.model).ranges:
        return usual
    ratios = []
    for sizes in tuned_sizes(model.dimensions):
        specs = signature_of(model).at(sizes).inputs
        inputs = list(draw_inputs(specs, stretched(model.reference.inputs, specs)).values())
        with contextlib.suppress(InputError):  # the model may not take these sizes together
            clocks = [ModelClock(built.clock.engine, inputs) for built in (centre, rival)]
            before, after = in_rounds(clocks, _CONFIRMATION[0], 0.0)
            ratios.append(after.calls / before.calls)
    return np.asarray(np.mean(ratios, axis=0)) if ratios else usual


def _is_right(built: _Built) -> bool:
    def run(arrays: Arrays) -> list[np.ndarray]:
        return built.clock.engine(
            [spec.array(arrays[spec.name]) for spec in built.model.inputs], {}
        )

    return not any(reference.judge(run).fault for reference in built.model.references())


def _peer(model: Lowered, threads: int) -> list[partial]:
    try:
        return (
            [partial(model.open_peer(threads), model.reference.inputs)] if model.open_peer else []
        )
    except InputError:  # its optimiser fails on some models that it runs as they are
        return []
