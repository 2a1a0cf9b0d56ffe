"""The descent whose coordinates are the arithmetics of a model's layers.

The layers' rounding errors are nearly independent, so their squares add up. That orders all steps
by the time that they save for the error that they spend. But only the order is taken on trust:
whether a mixture keeps the tolerance is measured.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..experience.mixtures import Mixture, Mixtures, Point

#: By which the error on another input may be above the usual one. Three are too few: the spread is
#: known only roughly, and the search favours the mixtures in which it happens to look small.
_DEVIATIONS = 4.0
#: Of the errors' logarithms: the spread that is expected, and for how many examples that counts.
_USUAL_SPREAD, _WEIGHT_OF_THAT = 0.2, 2
_REDRAWN = 1.05  # other schedules change last bits, and so which way some values are rounded
_NEGLIGIBLE = 0.25  # of the tolerance: an arithmetic with less error is not looked into by layer
_SHARES_OF_THE_ROOM = 1.0, 0.5, 0.25
_FOR_EXTRAS = 0.7  # of the time, up to which it measures what a result can do without
_TINY = 1e-12


def needed_tolerance(errors: Sequence[float]) -> float:
    """The least that inputs like those with these errors can be expected to keep."""
    logs = np.log(np.maximum(errors, _TINY))
    above = np.maximum(logs - np.median(logs), 0)  # how far the lower ones fall is of no concern
    squares = 2 * float(np.square(above).sum()) + _WEIGHT_OF_THAT * _USUAL_SPREAD**2
    spread = math.sqrt(squares / (len(logs) - 1 + _WEIGHT_OF_THAT) * (1 + 1 / len(logs)))
    return max(math.exp(np.median(logs) + _DEVIATIONS * spread), _REDRAWN * max(errors))


def fastest(record: Mixtures, tolerance: float, allowed: Collection[str]) -> Point | None:
    """Of the points that keep the tolerance with these arithmetics, if any beats float32."""
    fitting = [
        point
        for point in record.points
        if set(point.mixture.values()).issubset(allowed)
        and needed_tolerance(point.errors) <= tolerance
        and record.secs_of(point.mixture) < record.secs
    ]
    return min(fitting, key=lambda point: record.secs_of(point.mixture), default=None)


@dataclass(eq=False)
class MixtureDescent:
    """It adds to the record, and measures nothing again that is in there."""

    record: Mixtures
    allowed: Sequence[str]  # the arithmetics
    tolerance: float
    #: A mixture's error on each example; and on a few of them together, which is quicker.
    errors_of: Callable[[Mixture], list[float]]
    rough_error_of: Callable[[Mixture], float]
    #: The share of its time that is gone.
    progress: Callable[[], float]

    def run(self) -> None:
        self.try_uniform()
        if (path := self._path()) and self.has_time() and not self._fits(path[-1]):
            self._look_into_layers()
            self._bisect(self._path())
            self._fill()

    def try_uniform(self) -> None:
        """Each arithmetic alone. Even without time, or it would have been compiled in vain."""
        for name in self._arithmetics:
            self._point(self._uniform(name))

    def has_time(self, share: float = 1.0) -> bool:
        return self.progress() < share

    def survey(self) -> None:
        """Measure along the whole path, at each doubling of the error, for other tolerances."""
        last = 0.0
        for mixture in (path := self._path()):
            variance = self._variance(mixture)
            is_due = variance > 4 * last or mixture is path[-1]
            if is_due and variance > (self.tolerance / 100) ** 2 and self.has_time(_FOR_EXTRAS):
                self._point(mixture)
                last = variance

    @property
    def _arithmetics(self) -> list[str]:
        return [name for name in self.allowed if self.record.savings.get(name)]

    def _uniform(self, name: str) -> Mixture:
        return dict.fromkeys(self.record.savings[name], name)

    def _point(self, mixture: Mixture) -> Point:
        point = next((point for point in self.record.points if point.mixture == mixture), None)
        if point is None:
            self.record.points.append(point := Point(dict(mixture), self.errors_of(mixture)))
        return point

    def _fits(self, mixture: Mixture) -> bool:
        return needed_tolerance(self._point(mixture).errors) <= self.tolerance

    def _look_into_layers(self) -> None:
        """Measure each step alone."""
        uniform = {x: self._point(self._uniform(x)) for x in self._arithmetics}
        needs = {name: needed_tolerance(point.errors) for name, point in uniform.items()}
        # One that cannot even be had in all layers comes before any that is further off still.
        order = sorted(needs, key=lambda x: (needs[x] <= self.tolerance, needs[x]))
        for name in (x for x in order if needs[x] > _NEGLIGIBLE * self.tolerance):
            alone, savings = (
                self.record.errors_alone.setdefault(name, {}),
                self.record.savings[name],
            )
            for layer in sorted(savings.keys() - alone.keys(), key=lambda x: (-savings[x], x)):
                if self.has_time(_FOR_EXTRAS):
                    alone[layer] = self.rough_error_of({layer: name})

    def _bisect(self, path: list[Mixture]) -> None:
        fitting, failing = -1, len(path)
        while failing - fitting > 1 and self.has_time():
            middle = (fitting + failing) // 2
            fitting, failing = (middle, failing) if self._fits(path[middle]) else (fitting, middle)

    def _fill(self) -> None:
        """The path's next step was too dear, but smaller ones may still find room."""
        while centre := fastest(self.record, self.tolerance, self.allowed):
            variance = self._variance(centre.mixture)
            room = variance * ((self.tolerance / needed_tolerance(centre.errors)) ** 2 - 1)
            ends = (self._path(centre.mixture, room * share)[-1:] for share in _SHARES_OF_THE_ROOM)
            if not any(self.has_time() and self._fits(rival) for end in ends for rival in end):
                return

    def _path(self, start: Mixture | None = None, room: float = math.inf) -> list[Mixture]:
        """Each mixture is faster than the last, by the step that saves most for its variance."""
        mixture, path = dict(start or {}), list[Mixture]()
        variances = dict(self._variances())

        def cost(layer: str, name: str) -> float:
            return variances[layer, name] - variances.get((layer, mixture.get(layer, "")), 0.0)

        def gain(layer: str, name: str) -> float:
            return self.record.saving(layer, name) - self.record.saving(
                layer, mixture.get(layer, "")
            )

        while steps := [step for step in variances if gain(*step) > 0 and cost(*step) <= room]:
            layer, name = min(steps, key=lambda step: cost(*step) / gain(*step))
            room -= cost(layer, name)
            mixture[layer] = name
            path.append(dict(mixture))
        return path

    def _variance(self, mixture: Mixture) -> float:
        return sum(x for (layer, name), x in self._variances() if mixture.get(layer) == name)

    def _variances(self) -> Iterator[tuple[tuple[str, str], float]]:
        """Of each step. One that was not measured alone has an even share of its arithmetic's."""
        for name in self._arithmetics:
            uniform = self._point(self._uniform(name))
            share = float(np.mean(np.square(uniform.errors))) / len(uniform.mixture)
            alone = self.record.errors_alone.get(name, {})
            for layer in uniform.mixture:
                yield (layer, name), alone[layer] ** 2 if layer in alone else share
