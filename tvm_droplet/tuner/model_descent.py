"""The descent on a whole model, whose coordinates are the compiler's choices."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from tvm.target import Target

from ..compiler.variants import Lowered, with_choices
from ..errors import InputError, TuningError
from ..graph.choices import Decision, SiteKey
from ..measure.profiling import Timing, in_rounds
from ..search.descent import Descent
from ..search.whole_model import helpful, without_spikes
from ..shapes.ranges import tuned_sizes
from ..workdir.directory import WorkDirectory
from ..workdir.models import ModelRecord, ModelStep
from .model_build import Built

#: What a probe of each kind is expected to save of the kernels that it touches.
_PROMISE = {Decision.ALGORITHM: 0.08, Decision.MICROKERNEL: 0.05, Decision.FUSION: 0.05}
_NEGLIGIBLE = 0.002  # a saving, as a share of the model's latency
_SHORTEST_SECS = 2e-6
_LEAST_BUILD_SECS = 0.5
_PVALUE = 0.05
_PROBE, _CONFIRMATION = (5, 0.6), (6, 1.0)  # the fewest rounds and seconds
_Point = frozenset[tuple[SiteKey, str]]


class ModelDescent:
    def __init__(
        self, centre: Built, target: Target, directory: WorkDirectory, record: ModelRecord
    ) -> None:
        self._target, self._directory, self._record = target, directory, record
        self.centre, self.spent_secs, self.build_secs = centre, 0.0, _LEAST_BUILD_SECS
        self._timing = in_rounds([centre.clock], 2, 0.0)[0]

    @property
    def model(self) -> Lowered:
        return self.centre.model

    @property
    def secs(self) -> float:
        return float(np.median(self._timing.calls))

    @property
    def weight_bytes(self) -> int:
        return int(sum(kernel["weight_bytes"] for kernel in self.centre.clock.kernels))

    @property
    def step_secs(self) -> float:
        return 2 * (self.build_secs + max(12 * self.secs, 1))

    def shares(self) -> Counter[str]:
        """Of a call's time, by the kernels' names, for those that are long enough to be timed."""
        shares: Counter[str] = Counter()
        for kernel, secs in zip(self.centre.clock.kernels, self._kernel_secs, strict=True):
            if secs > _SHORTEST_SECS * kernel["calls"]:
                shares[kernel["name"]] += secs / self.secs
        return shares

    @property
    def has_steps_left(self) -> bool:
        """A narrowed model has taken its steps already, from the choices that it had then."""
        return self.model.exact is None and bool(self._promises())

    def step(self) -> None:
        start, promises = time.monotonic(), self._promises()
        kind = max(promises, key=promises.__getitem__)
        self.centre = centre = self._attempt(dict(self.model.chosen)) or self.centre  # as tuned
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

    @property
    def _kernel_secs(self) -> np.ndarray:
        return np.asarray(np.median(self._timing.kernels, axis=0))

    def _untried(self, kind: Decision) -> dict[SiteKey, str]:
        changes = {}
        for key, site in self.model.sites.items():
            tried = [site.value, *self._record.tried.get(key, ())]
            if key.decision is kind and (left := [x for x in site.options if x not in tried]):
                changes[key] = left[0]
        return changes

    def _promises(self) -> dict[Decision, float]:
        promises = {}
        for kind in _PROMISE:
            nodes = {x for key in self._untried(kind) for x in self.model.sites[key].origins}
            touched = [not nodes.isdisjoint(own) for own in _nodes(self.centre)]
            promises[kind] = _PROMISE[kind] * float(self._kernel_secs[touched].sum())
        return {kind: secs for kind, secs in promises.items() if secs > _NEGLIGIBLE * self.secs}

    def _next(self, kind: Decision, point: _Point, stride: int) -> Iterator[_Point]:
        """The centre with the changes that a probe has found to help."""
        centre, changes = self.centre, self._untried(kind) if stride == 1 else {}
        for key, option in changes.items():
            tried = self._record.tried.setdefault(key, [centre.model.sites[key].value])
            tried.append(option)
        if changes and (probe := self._attempt(dict(point) | changes)):
            self._timing, after = in_rounds([centre.clock, probe.clock], *_PROBE)
            origins = {key: centre.model.sites[key].origins for key in changes}
            times = self._timing.kernels, after.kernels
            if sites := helpful(origins, [_nodes(centre), _nodes(probe)], times):
                yield frozenset((dict(point) | {key: changes[key] for key in sites}).items())

    def _move(self, rival: Built, timing: Timing, gain: float) -> None:
        moves = [
            f"{key}: {self.model.sites[key].value} to {value}"
            for key, value in rival.model.chosen.items()
            if key in self.model.sites and self.model.sites[key].value != value
        ]
        self.centre, self._timing = rival, timing
        self._record.chosen = dict(rival.model.chosen)
        self._record.steps.append(ModelStep("; ".join(moves), gain))

    def _attempt(self, chosen: dict[SiteKey, str]) -> Built | None:
        start = time.monotonic()
        try:
            return Built.of(
                with_choices(self.model, chosen), self._directory.database, self._target
            )
        except (TuningError, InputError):  # as a trial that fails
            return None
        finally:
            self.build_secs = max(0.7 * self.build_secs, time.monotonic() - start)


def _nodes(built: Built) -> list[list[str]]:
    return [kernel["nodes"] for kernel in built.clock.kernels]


def _at_all_sizes(centre: Built, rival: Built, usual: np.ndarray) -> np.ndarray:
    """Each round's ratio of their times. With ranges, it is the mean over the tuned sizes."""
    if not (model := centre.model).ranges:
        return usual
    ratios = []
    for sizes in tuned_sizes(model.dimensions):
        if all(clocks := [built.clock_at(sizes) for built in (centre, rival)]):
            before, after = in_rounds(list(filter(None, clocks)), _CONFIRMATION[0], 0.0)
            ratios.append(after.calls / before.calls)
    return np.asarray(np.mean(ratios, axis=0)) if ratios else usual


def _is_right(built: Built) -> bool:
    return not any(reference.judge(built.run).fault for reference in built.model.references())
