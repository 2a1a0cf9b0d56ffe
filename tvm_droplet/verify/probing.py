"""The references for a model's probes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ..errors import InputError
from ..runtime.tensors import Arrays, Specs
from .agreement import model_tolerance
from .inputs import is_float, numpy_dtype
from .probes import NANS, Probe, inputs_for
from .reference import Kind, Reference, Run

_KEPT_BYTES = 1 << 22  # of one probe's outputs; larger ones are computed again when they are needed


class Probing:
    """Call it with the ordinary reference. `open_run` may be slow, and what it gives large."""

    def __init__(
        self,
        open_run: Callable[[], Run],
        specs: Specs,
        probes: Sequence[Probe],
        seed: int,
        fixed: Arrays | None = None,
    ) -> None:
        """No probe changes the `fixed` inputs."""
        self._fixed = fixed or {}
        specs = tuple(spec for spec in specs if spec.name not in self._fixed)
        self._open_run, self._specs, self._probes, self._seed = open_run, specs, probes, seed
        self._kept: dict[tuple[str, bool, int], list[np.ndarray] | None] = {}

    def __call__(self, ordinary: Reference) -> Iterator[Reference]:
        """One at a time. Inputs that are not valid for the model are left out."""
        open_run, is_narrow = cache(self._open_run), self._is_narrow(ordinary)
        for probe in self._probes:
            if probe.scale < 1 and (is_narrow or ordinary.tolerance.is_quantised):
                continue  # such a model has no small values
            attempts = inputs_for(
                probe, self._specs, ordinary.inputs, self._seed, is_narrow=is_narrow
            )
            for attempt, inputs in enumerate(attempts):
                key = probe.name, is_narrow, attempt
                outputs = (
                    self._kept[key]
                    if key in self._kept
                    else _valid(open_run(), probe, {**inputs, **self._fixed})
                )
                if sum(array.nbytes for array in outputs or ()) <= _KEPT_BYTES:
                    self._kept[key] = outputs
                if outputs is not None:
                    yield _reference(ordinary, probe, inputs, outputs)
                    break

    def _is_narrow(self, ordinary: Reference) -> bool:
        floats = (numpy_dtype(spec.dtype) for spec in self._specs if is_float(spec.dtype))
        has_halves = ordinary.tolerance.relative == model_tolerance(["float16"]).relative
        return has_halves or any(dtype.itemsize < 4 for dtype in floats)


def _valid(run: Run, probe: Probe, inputs: Arrays) -> list[np.ndarray] | None:
    """`None` where `run` refuses the inputs, or makes NaN of numbers."""
    try:
        outputs = run(inputs)
    except InputError:
        return None
    makes_nan = probe not in NANS and any(np.isnan(array).any() for array in outputs)
    return None if makes_nan else outputs


def _reference(
    ordinary: Reference, probe: Probe, inputs: Arrays, outputs: list[np.ndarray]
) -> Reference:
    least_scale = ordinary.tolerance.least_scale * probe.scale
    return replace(
        ordinary,
        inputs={**ordinary.inputs, **inputs},
        outputs=outputs,
        tolerance=ordinary.tolerance._replace(least_scale=least_scale, is_mixed=probe.scale < 1),
        case=f"{probe.name} and {ordinary.case}" if ordinary.case else probe.name,
        kind=Kind.PROBE,
        undisturbed=ordinary.outputs if probe.is_local else None,
    )
