"""Build, check and time other settings of a model's layers, inside calls of that model."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from tvm.s_tir import Schedule
from tvm.target import Target
from tvm.tirx import PrimFunc

from ..compiler.build import as_instance
from ..errors import TuningError
from ..layers.layer import Layer
from ..layers.settings import note_settings
from ..measure.heat import Version, heat
from ..measure.profiling import ModelClock
from ..measure.stand_ins import load_stand_ins, standing_in
from ..program.kernels import Kernel
from ..program.objects import objects_of
from ..search.core.axes import Values
from ..search.joint import LayerDescent, Rival
from ..verify.agreement import Tolerance, mismatch
from ..verify.allowed_error import relative_error
from .workload import Task


@dataclass(eq=False, kw_only=True)
class PlacedLayer(LayerDescent):
    task: Task
    layer: Layer
    func: PrimFunc  # as the model has it; the task's may be an instance of it
    launches: Mapping[int, Kernel]  # by their numbers, those that a call reaches
    clock: ModelClock  # at the task's sizes
    versions: dict[Values, Version] = field(default_factory=dict)

    def schedule(self, values: Values) -> Schedule:
        return note_settings(Schedule(self.task.mod), self.layer, self.settings(values))

    def kernels(self, values: Values) -> dict[int, Kernel]:
        own = Kernel.of("", as_instance(self.func, self.schedule(values), self.layer.cpu))
        return {at: replace(x, func=own.func, digest=own.digest) for at, x in self.launches.items()}


class Readings(NamedTuple):
    """Of one call of a kernel. The two were timed in pairs."""

    secs: np.ndarray
    centre_secs: np.ndarray

    @property
    def gains(self) -> list[float]:
        return list(map(float, np.log(self.centre_secs / self.secs)))


_Entrant = tuple[PlacedLayer, Values]


class InPlace:
    def __init__(self, target: Target, tolerance: Tolerance, seed: int, noise: float = 0.0) -> None:
        """In a narrowed model, other last bits draw the roundings anew: that is its `noise`."""
        self._noise = noise
        self._target, self._tolerance, self._rng = target, tolerance, np.random.default_rng(seed)
        self._expected: dict[ModelClock, list[np.ndarray]] = {}
        #: Of the latest heat.
        self.build_secs = self.measure_secs = 0.0

    def time_centres(self, layers: Sequence[PlacedLayer]) -> dict[PlacedLayer, np.ndarray | str]:
        """The readings of each, or why it has none."""
        faults = self._prepare([(layer, layer.centre) for layer in layers])
        sound = {layer: [layer.centre] for layer in layers if (layer, layer.centre) not in faults}
        readings = {layer: own[0] for layer, own in self._time(sound, 0.0).items()}
        return {**readings, **{layer: fault for (layer, _), fault in faults.items()}}

    def time_rivals(
        self, layers: Sequence[PlacedLayer], rivals: Sequence[Rival], secs: float
    ) -> dict[Rival, Readings | str]:
        """The same, for about so many seconds. All of the `layers` run as their centres."""
        entrants = {rival: (placed(rival), rival.values) for rival in rivals}
        faults = self._prepare(list(entrants.values()))
        clocks = {layer.clock for layer, _ in entrants.values()}
        points = {layer: [layer.centre] for layer in layers if layer.clock in clocks}
        for layer, values in (x for x in entrants.values() if x not in faults):
            points[layer].append(values)
        readings = self._time(points, secs)
        return {
            rival: faults.get((layer, values))
            or Readings(readings[layer][points[layer].index(values)], readings[layer][0])
            for rival, (layer, values) in entrants.items()
        }

    def _time(
        self, points: Mapping[PlacedLayer, list[Values]], secs: float
    ) -> dict[PlacedLayer, np.ndarray]:
        start, readings = time.monotonic(), dict[PlacedLayer, np.ndarray]()
        clocks = dict.fromkeys(layer.clock for layer in points)
        for clock in clocks:
            versions = {
                layer: [layer.versions[values] for values in own]
                for layer, own in points.items()
                if layer.clock is clock
            }
            readings |= heat(clock, versions, secs / len(clocks), self._rng)
        for layer, own in readings.items():
            layer.secs = layer.task.calls * float(np.median(own[0]))
        self.measure_secs += time.monotonic() - start
        return readings

    def _prepare(self, entrants: Iterable[_Entrant]) -> dict[_Entrant, str]:
        """Build and check those that are new, and say which have failed."""
        start, new = time.monotonic(), [(x, own) for x, own in entrants if own not in x.versions]
        faults = self._build(new)
        self.build_secs = time.monotonic() - start
        # One call checks a version of every layer.
        calls, seen = defaultdict[object, list[_Entrant]](list), defaultdict[PlacedLayer, int](int)
        for layer, values in (entrant for entrant in new if entrant not in faults):
            calls[layer.clock, seen[layer]].append((layer, values))
            seen[layer] += 1
        for together in filter(self._fault, calls.values()):
            faults |= {entrant: fault for entrant in together if (fault := self._fault([entrant]))}
        self.measure_secs = time.monotonic() - start - self.build_secs
        return faults

    def _build(self, entrants: Sequence[_Entrant]) -> dict[_Entrant, str]:
        kernels = {(layer, values): layer.kernels(values) for layer, values in entrants}
        with contextlib.suppress(TuningError):  # side by side, and then each is found compiled
            objects_of((x for own in kernels.values() for x in own.values()), self._target)
        objects, faults = dict[str, bytes](), {}
        for entrant, own in kernels.items():
            try:
                objects |= objects_of(own.values(), self._target)
            except TuningError as error:
                faults[entrant] = str(error)
        if objects:
            loaded = load_stand_ins(objects, entrants[0][0].clock.engine)
        for (layer, values), own in kernels.items():
            if (layer, values) not in faults:
                symbols = {at: kernel.symbol(self._target) for at, kernel in own.items()}
                layer.versions[values] = {at: loaded[symbol] for at, symbol in symbols.items()}
        return faults

    def _fault(self, entrants: Sequence[_Entrant]) -> str | None:
        """The model's own kernels have passed its check, and so give the right outputs."""
        clock = entrants[0][0].clock
        if clock not in self._expected:
            self._expected[clock] = clock.engine(clock.inputs, {})
        table = {at: x for layer, own in entrants for at, x in layer.versions[own].items()}
        clock.engine.poison(True)  # or the arena would still hold what a version fails to write
        try:
            with standing_in(clock.engine, len(clock.kernels), table):
                outputs = clock.engine(clock.inputs, {})
        finally:
            clock.engine.poison(False)
        for ours, expected in zip(outputs, self._expected[clock], strict=True):
            fault = mismatch(ours, expected, self._tolerance)
            if fault and not relative_error(ours, expected) < self._noise:
                return f"wrong output: {fault}"
        return None


def placed(rival: Rival) -> PlacedLayer:
    assert isinstance(rival.layer, PlacedLayer)
    return rival.layer


def launches_of(name: str, kernels: Sequence[Kernel], secs: np.ndarray) -> dict[int, Kernel]:
    """From a program's kernels, and their times in a call. A branch that is not taken has none."""
    return {at: kernel for at, kernel in enumerate(kernels) if kernel.name == name and secs[at]}
