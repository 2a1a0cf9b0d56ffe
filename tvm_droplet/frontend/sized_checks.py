"""References at the sizes where code for a whole range goes wrong."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ..errors import InputError
from ..runtime.dimensions import Dimension, Sizes, format_sizes
from ..runtime.tensors import Arrays, Specs, TensorSpec, sizes_shown
from ..shapes.ranges import awkward_sizes, ends
from ..verify.agreement import Tolerance
from ..verify.probes import Probe
from ..verify.probing import Probing
from ..verify.reference import Kind, Reference, Run, compute_reference
from .memory import require_memory

_KEPT_BYTES = 1 << 24  # of one reference; a larger one is computed again when it is needed


class SizedChecks:
    """Call it with the ordinary reference. `open_run` may be slow, and what it gives large."""

    def __init__(
        self,
        open_run: Callable[[], Run],
        specs: Specs,
        dimensions: Sequence[Dimension],
        given: Arrays,
        seed: int,
    ) -> None:
        self._open_run, self._specs, self._given, self._seed = open_run, specs, given, seed
        self._ends = ends(dimensions)
        self._points = [*self._ends, *awkward_sizes(dimensions, seed)]
        for switch in (spec.name for spec in specs if spec.holds):
            self.add([{**sizes, switch: 1 - sizes[switch]} for sizes in self._points])
        self._kept: dict[int, Reference] = {}
        for sizes in self._ends:
            require_memory(spec.at(sizes) for spec in specs)

    def add(self, points: Iterable[Sizes]) -> None:
        """Also check at these sizes."""
        for sizes in points:
            if sizes not in self._points:
                self._points.append(sizes)

    def __call__(self, ordinary: Reference) -> Iterator[Reference]:
        open_run = cache(self._open_run)
        for number, sizes in enumerate(self._points):
            if (found := self._kept.get(number) or self._at(sizes, open_run(), self._seed)) is None:
                continue
            if sum(x.nbytes for x in (*found.inputs.values(), *found.outputs)) < _KEPT_BYTES:
                self._kept[number] = found
            redraw = partial(self._redrawn, ordinary, sizes, open_run)
            yield replace(_like(ordinary, found, sizes), redraw=redraw)

    def probed(
        self, ordinary: Reference, sizes: Sizes, probes: Sequence[Probe]
    ) -> Iterator[Reference]:
        """At sizes that take another branch than the usual ones do."""
        if found := self._at(sizes, self._open_run(), self._seed):
            there, specs = _like(ordinary, found, sizes), tuple(x.at(sizes) for x in self._specs)
            yield there
            yield from Probing(self._open_run, specs, probes, self._seed)(there)

    def _redrawn(
        self, ordinary: Reference, sizes: Sizes, open_run: Callable[[], Run]
    ) -> Reference | None:
        found = self._at(sizes, open_run(), self._seed + 1)
        return found and _like(ordinary, found, sizes)

    def _at(self, sizes: Sizes, run: Run, seed: int) -> Reference | None:
        """Inside the ranges a model may refuse some sizes, as a sum of two that is too large."""
        specs = [spec.at(sizes) for spec in self._specs]
        try:
            given = stretched(self._given, specs)
            return compute_reference(run, specs, given, (), Tolerance(), seed=seed)
        except InputError as error:
            if sizes in self._ends:
                where = f"at {format_sizes(sizes)}, an end of a range that may be too wide"
                raise InputError(f"{where}: {error}") from None
        return None


def _like(ordinary: Reference, found: Reference, sizes: Sizes) -> Reference:
    case, kind = format_sizes(sizes), Kind.OTHER_SIZES
    return replace(ordinary, inputs=found.inputs, outputs=found.outputs, case=case, kind=kind)


def at_usual_sizes(
    specs: Specs, dimensions: Sequence[Dimension], given: Arrays
) -> tuple[Specs, Arrays]:
    """The inputs of the ordinary reference. The user's empty arrays cannot be among them."""
    if not dimensions:
        return specs, given
    seen = sizes_shown(specs, dimensions, given)
    usual = {x.name: x.usual for x in dimensions}
    specs = tuple(spec.at(usual) for spec in specs)
    return specs, given if seen.items() <= usual.items() else stretched(given, specs)


def stretched(given: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """The user's values, cut or repeated to other shapes, are likelier to be valid than others."""
    arrays = {}
    for spec in (
        spec for spec in specs if spec.holds is None and np.size(given.get(spec.name, ()))
    ):
        array = np.asarray(given[spec.name])
        places = (
            np.arange(new) % old for new, old in zip(spec.fixed_shape, array.shape, strict=True)
        )
        arrays[spec.name] = np.asarray(array[np.ix_(*places)])
    return arrays
